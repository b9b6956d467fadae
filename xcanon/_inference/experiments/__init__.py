"""Factorial and repeated-measures designs, stated by a formula."""
