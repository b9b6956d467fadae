"""Affine-invariant scores for rows: spatial ranks and signs, and invariant coordinates."""
