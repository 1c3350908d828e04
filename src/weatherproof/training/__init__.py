"""The classifier training loop, which all methods share."""
