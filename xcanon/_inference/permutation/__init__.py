"""Permutation p-values for the linear tests."""
