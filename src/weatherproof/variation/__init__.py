"""Variation models: generative models of a corruption."""
