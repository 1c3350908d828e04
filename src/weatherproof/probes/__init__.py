"""Linear heads on a frozen backbone's features, and their adaptation to a target domain."""
