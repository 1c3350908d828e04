# A model for your site (the target domain). dataset.path holds train/<class>/, with labelled images,
# and train-site/, with unlabelled ones from the site. For train-fog/, put fog in `corruptions`.
# docs/sites.md has the rest, and says when to fine-tune instead.
study: site
dataset:
  kind: folder
  path: photographs
  size: 168                     # a multiple of the backbone's 14-pixel patches
corruptions: [site]
classifiers: [timm/vit_small_patch14_dinov2.lvd142m]
methods: [linear-probe, mda-adapted-probe]
variations: [spectrum]
seeds: [0, 1, 2]
