"""Reading datasets from disk into image arrays."""
