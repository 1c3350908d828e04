# Snakemake applies this to every command, on top of any --profile. A key here replaces that
# profile's entire value, so resources do not belong here.

cores: all

# Jobs lock their own directories and write outputs atomically, so a killed run needs no cleanup.
nolock: true
ignore-incomplete: true
# Independent jobs continue after a failure. The report still waits for every job.
keep-going: true
scheduler: greedy
