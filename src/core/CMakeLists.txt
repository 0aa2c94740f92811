target_sources(deformkit PRIVATE checks.cpp conv_shape.cpp)
