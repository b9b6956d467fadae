"""Saved models: the format of docs/format.md, and the way to and from each model."""
