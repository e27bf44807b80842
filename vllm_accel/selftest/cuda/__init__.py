"""The checks of the kernels that only the CUDA backend has."""
