"""Numba kernels. The functions that `kernels.py` lists give them work space and threads.

Each of those has the name and the arguments of its twin.
"""
