"""Tests of single rows, and fits that outliers cannot pull towards themselves."""
