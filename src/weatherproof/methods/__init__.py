"""Training methods. Each generates the corrupted counterpart of a batch."""
