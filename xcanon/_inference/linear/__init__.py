"""Tests of a multivariate linear hypothesis."""
