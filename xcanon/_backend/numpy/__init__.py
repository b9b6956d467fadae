"""The NumPy back end, and its Numba kernels."""
