"""Obenchain (1969): the canonical form, and what follows from it."""
