"""Our functions, under the calling conventions of the projects' functions and kernels."""
