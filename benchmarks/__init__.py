"""Timings against a plain baseline. They need the library, but not Snakemake."""
