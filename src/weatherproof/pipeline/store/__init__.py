"""Results on disk: their addresses, and reusing, publishing and pruning them."""
