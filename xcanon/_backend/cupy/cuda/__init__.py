"""CUDA kernels. Each ``NAME.cu`` has a module ``NAME.py`` that launches it and holds its `PROGRAM`.

CuPy compiles a program on first use, and caches it on disk.
"""
