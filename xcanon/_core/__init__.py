"""The numerics, written once against the Array API.

Data are ``(b, n, p)`` with one flat batch axis, and weights are ``(b, n, 1)`` or None. Rows of
weight 0 hold finite numbers. Nothing here raises: a data set that is not finite gets rank -1.
"""
