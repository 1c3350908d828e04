# The best recipe found for a workstation without a GPU: MDA with `auto`, and self-training, on a
# narrow `resnet`. The baselines are Vanilla and MDA, with the paper's network and optimiser.
# `snakemake estimate` gives the time for your machine and data.
study: fast
train_severities: [5]
seeds: [0, 1, 2]
methods: [vanilla, mda, mda-self-training]
classifiers: [resnet, cnn]
variations: [auto]
resnet: {width: 16}
training:
  epochs: 8
  per_classifier:
    resnet:
      epochs: 12
      optimiser: adamw
      rate: 0.006
      weight_decay: 0.05
      schedule: one-cycle
      label_smoothing: 0.01
