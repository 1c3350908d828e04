"""From logits to metrics, statistics and tables."""
