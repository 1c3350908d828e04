"""Jobs, their addresses and Snakemake. The library never imports this package."""
