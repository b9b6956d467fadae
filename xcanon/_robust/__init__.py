"""Fits that outliers cannot pull towards themselves."""
