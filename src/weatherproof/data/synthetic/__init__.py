"""Synthetic traffic signs and corruptions."""
