"""The formulas of a multivariate linear hypothesis: its terms, statistics and laws."""
