"""Classification into populations that are known from samples."""
