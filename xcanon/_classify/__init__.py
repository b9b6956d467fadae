"""Ellison (1965): classification by least distance to linear manifolds."""
