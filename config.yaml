# The study of "From Snow to Rain". A file in studies/ overrides only the keys that it names.
# docs/configuration.md says what each change runs again.

study: paper                    # results go to results/<study>/

dataset:
  kind: cure-tsr                # cure-tsr | folder | gtsrb | drawn | imagenet-c | cifar-10-c | cifar-100-c
  path: null                    # your copy, an archive or a directory; null downloads
  clean: null                   # imagenet-c and cifar-c: your copy of the clean images
  url: null                     # a mirror to download from
  checksum: null                # the MD5 that the zip at `path` or `url` must have
  unreal: false                 # cure-tsr: add the rendered half to the real one
  size: auto                    # images are resized once: to a network's own size, or 32
  fit: auto                     # crop | pad | squash; auto crops a folder's photographs
  subset: null                  # score only this many test images, the same in every condition
  validation: auto              # fraction held out of training; auto: val/ if there, else 0.1 if needed
  test: auto                    # folder: fraction split off as test images; auto: 0.2 if there are none
  # file_column: image          # folder: a label table's columns, if their headings are unusual
  # label_column: breed
  # missing_labels: [NA, "?"]   # labels that mean none; [] makes every label a class
  # bit_depth: 12               # bits in use in 16-bit files; unset infers it from the dataset

drawn: {train: 2000, test: 1000, seed: 0}   # images in the synthetic dataset, kind `drawn`

# CURE-TSR's: decolorization, lens-blur, codec-error, darkening, dirty-lens,
# exposure, gaussian-blur, noise, rain, shadow, snow, haze. docs/datasets.md lists ImageNet-C's.
corruptions: [snow, rain]
train_corruptions: null         # what variation models imitate; null is each of `corruptions`
train_severities: [2, 5]        # snow+rain, or 2+5, makes one model for the whole set
seeds: [0, 1, 2, 3, 4]

# Each list also takes package.module:Name. Further methods: self-training, mda-self-training,
# mixup, cutmix, randaugment, dann, coral, augmix-jsd, mat-fast, oracle, pretrained; and on frozen
# features linear-probe, adapted-probe, mda-adapted-probe.
methods: [vanilla, at, augmix, mda, mrt, mat, mdat, mrat]
classifiers: [cnn]              # cnn | cnn-bn | resnet | resnet-thumbnail | timm/NAME
variations: [munit]             # munit | overlay | chain | filter | auto | spectrum
variation_seeds: shared         # shared: one variation model for all seeds | per-seed
custom: {}                      # arguments of your own classes: {"package.module:Name": {depth: 3}}
reads: {}                       # files that they read: {"package.module:Name": [table.npy]}
weights: {}                     # to score or fine-tune: {CLASSIFIER: weights.pt or results/site/best}
sweep: {}                       # a hyperparameter grid: {search.steps: [1, 2, 5]}
labels: {}                      # display names in tables and figures: {"my.module:Method": Ours}

cnn: {width: 32, hidden: 128}   # first convolution's channels, hidden units; for cnn-bn too
resnet: {width: 32}             # first convolution's channels

munit:
  iterations: 30000
  batch_size: 1
  rate: 0.0001                  # Adam's learning rate
  width: 64                     # channels of the first layer; each halving doubles them
  halvings: 2
  blocks: 4                     # residual blocks, in the content encoder and in the decoder
  mlp_width: 256                # of the network that turns z into AdaIN parameters

overlay:
  iterations: 2000
  batch_size: 32
  rate: 0.002                   # Adam's learning rate
  width: 16                     # channels of the convolutions that shape the noise

auto: {effort: 1.0}             # multiplies the steps that fit each candidate
chain: {effort: 1.0}
filter: {effort: 1.0}

training:                       # what auto means: from scratch (the paper's) | for a pretrained network
  epochs: auto                  # 100 | 3. The last one is reported
  batch_size: auto              # 64 | 32
  optimiser: auto               # adadelta | adamw; or sgd
  rate: null                    # learning rate; null: adadelta 1.0, sgd 0.05, adamw 0.003 | 0.001
  weight_decay: auto            # 0 | 0.05
  schedule: auto                # constant | one-cycle
  label_smoothing: 0.0
  augment: [auto]               # none | crop and colour; also rotate and flip
  backbone_rate: auto           # 0.03: the learning rate multiplier of pretrained weights
  per_classifier: {}            # overrides of the above: {resnet: {optimiser: adamw}}

search:
  samples: 10                   # the paper's k: samples of z for MRT and MRAT
  steps: 10                     # the paper's T: ascent steps for MAT, MDAT and MRAT
  step_size: 0.1                # of each ascent step
  fast_step_size: 0.5           # of mat-fast's one step per epoch
  radius: 1.0                   # z lies in the box [-radius, radius]

at: {steps: 10, step_size: 0.01, radius: 8/255}   # ascent on pixels in [0, 1]
augmix: {severity: 3, width: 3, alpha: 1.0}       # the original's defaults
mixup: {alpha: 0.2}                               # the mixing ratio is Beta(alpha, alpha)
cutmix: {alpha: 1.0}
randaugment: {operations: 2, magnitude: 9}        # magnitude is 0 to 30
dann: {weight: 1.0, hidden: 1024}                 # the final lambda; the discriminator's width
coral: {weight: 1.0}                              # of the CORAL loss

evaluation:
  split: test                   # test | validation; tune on validation
  severities: null              # null is all that the data has
  ece_bins: 15
  transfer: false               # also test models on corruptions that they were not trained for
  temperature: false            # also report temperature-scaled scores; needs dataset.validation
  # Test-time adaptation (TTA): none | batchnorm | batchnorm-single | batchnorm-full
  # | batchnorm-sorted | batchnorm-site | tent | eata | sar | roid | cmf | zerosiam | spa
  # | neo | lame
  adaptations: [none]
  streams: [reset]              # reset | continual | mixed | sorted
  overlaps: drop                # folder: drop | keep the scored images that were also trained on
  holdout_corruptions: []       # untested corruptions on which `prior: auto` is chosen
  logits: all                   # of a pretrained network | dataset: its classes' only (ImageNet-R)

batchnorm:
  batch_size: auto              # n: the adaptation batch size; 256, or 64 for a pretrained network
  prior: 16                     # N: the training statistics count as this many images; or auto
  curve: []                     # values of n for the figure of error against n: [1, 8, 64]

# `auto` and null are the authors' values for the dataset, the architecture, the batch size and the
# number of classes: see docs/adaptation.md.
tent: {batch_size: auto, optimiser: auto, rate: null}
eata: {batch_size: auto, optimiser: auto, rate: null, beta: null, similarity: null}
sar: {batch_size: auto, optimiser: auto, rate: null, rho: 0.05, collapse: null}
roid: {batch_size: auto, optimiser: auto, rate: null}
cmf: {batch_size: auto, optimiser: auto, rate: null}
zerosiam: {batch_size: auto, rate: null, projection_rate: null}
spa: {batch_size: auto, rate: null, projection_rate: null, mask_probability: null, noise_fraction: null}
neo: {batch_size: auto, momentum: null}
lame: {batch_size: auto, neighbours: 5}

report: {style: null}           # for the figures: the name of a matplotlib style, or its file

compute:                        # of these, only `precision` is part of a result's address
  device: auto                  # auto | cpu | cuda
  precision: auto               # auto | bfloat16 | float32
  compile: auto                 # auto | true | false
  cuda_graphs: true             # on a GPU, replay each step as a CUDA graph
  threads: auto                 # per training job
  checkpoint_minutes: 3
  max_minutes: 720              # the longest time that a cluster job asks for
