# The experiment of Schneider et al. 2020: ResNet-50 on ImageNet-C, with batch norm adapted. It
# downloads 66 GB unless dataset.path names your copy, and needs a GPU: see `snakemake estimate`.
# `dataset: {subset: 5000}` does a tenth of the work.
study: imagenet-c
dataset: {kind: imagenet-c, size: auto}
classifiers: [timm/resnet50.tv_in1k]
methods: [pretrained]
seeds: [0]
corruptions:
  [gaussian-noise, shot-noise, impulse-noise, defocus-blur, glass-blur, motion-blur, zoom-blur,
   snow, frost, fog, brightness, contrast, elastic-transform, pixelate, jpeg-compression]
evaluation:
  adaptations: [none, batchnorm, batchnorm-full]
  holdout_corruptions: [speckle-noise, gaussian-blur, spatter, saturate]
batchnorm:
  batch_size: 8
  prior: auto
  curve: [1, 8, 64]
