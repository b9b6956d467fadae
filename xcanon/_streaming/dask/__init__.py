"""The public functions on Dask arrays. Each task runs eager code on one block."""
