"""Tests and related statistics that depend on the data only through their canonical form."""
