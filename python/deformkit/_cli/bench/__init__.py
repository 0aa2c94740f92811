"""`python -m deformkit bench`. The checkout's benchmarks use its layers, timer and flags too."""
