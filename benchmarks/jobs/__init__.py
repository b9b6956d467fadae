"""The table of `make bench`: every public job, beside the same job by hand."""
