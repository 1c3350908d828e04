"""Readers for each `dataset.kind`."""
