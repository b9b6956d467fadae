"""The CuPy back end, and its CUDA kernels."""
