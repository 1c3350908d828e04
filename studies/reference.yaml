# The paper's grid at a workstation's size: all eight methods on GTSRB with synthetic snow and rain.
# On 7,841 training images it takes 115 minutes on 2 cores, and GTSRB has 26,640. `snakemake estimate`
# gives the figure for your machine and data. docs/results.md has the outcome.
study: reference
dataset: {kind: gtsrb}
seeds: [0, 1, 2]
variations: [overlay]
training: {epochs: 8}
