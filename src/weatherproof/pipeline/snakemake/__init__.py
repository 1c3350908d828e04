"""Executing a plan with Snakemake, on a workstation or a cluster."""
