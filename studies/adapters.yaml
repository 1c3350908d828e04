# Test-time adapters on ResNet-50, under ImageNet-C's 15 corruption types, synthesised on your
# photographs of ImageNet's classes. Set dataset.path to a directory of WordNet ids. It needs
# `pip install imagecorruptions-imaug`. docs/results.md has the outcome.
study: adapters
dataset: {kind: folder, path: imagenet-sample.zip, size: auto}
classifiers: [timm/resnet50.tv_in1k]
methods: [pretrained]
seeds: [0]
corruptions:
  [gaussian-noise, shot-noise, impulse-noise, defocus-blur, glass-blur, motion-blur, zoom-blur,
   snow, frost, fog, brightness, contrast, elastic-transform, pixelate, jpeg-compression]
evaluation:
  severities: [3]
  adaptations:
    [none, batchnorm, batchnorm-single, batchnorm-full, batchnorm-sorted, tent, eata, sar, roid]
