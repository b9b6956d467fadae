"""Fits of data that are not in memory: streams, mapped files and Dask arrays."""
