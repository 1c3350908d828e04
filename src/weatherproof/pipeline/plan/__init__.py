"""From a config to jobs. Nothing here writes a result or knows of Snakemake."""
