"""The built-in networks, and reading and writing trained models."""
