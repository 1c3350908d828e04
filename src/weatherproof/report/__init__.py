"""Figures and the HTML report, from a study's tables."""
