"""Variation models that are fitted to a site through a clean-trained reference network."""
