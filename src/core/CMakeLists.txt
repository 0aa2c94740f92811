target_sources(deformkit PRIVATE checks.cpp conv_call.cpp conv_shape.cpp gather_call.cpp
                                 gather_shape.cpp)
