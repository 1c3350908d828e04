# Does adapting batch norm at test time add to model-based training, or replace it? On CURE-TSR.
# `snakemake estimate --configfile studies/adaptation.yaml` says how long it takes.
study: adaptation
dataset: {validation: 0.1}
classifiers: [cnn-bn]
methods: [vanilla, at, augmix, mda, mat]
train_severities: [5]
evaluation:
  adaptations: [none, batchnorm, batchnorm-single, batchnorm-full, batchnorm-sorted]
  holdout_corruptions: [gaussian-blur, noise]
  temperature: true
batchnorm:
  prior: auto
  curve: [1, 4, 16, 64, 256, 1024]
