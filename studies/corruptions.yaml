# Does one `overlay`, with one setting, learn every corruption type? MDA against the oracle on
# GTSRB, with all twelve synthetic. docs/results.md has the outcome.
study: corruptions
dataset: {kind: gtsrb}
corruptions:
  [decolorization, lens-blur, codec-error, darkening, dirty-lens, exposure,
   gaussian-blur, noise, rain, shadow, snow, haze]
train_severities: [5]
seeds: [0, 1]
methods: [vanilla, mda, oracle]
variations: [overlay]
# After so few epochs, Adadelta's score can differ by 20 points between seeds.
training: {epochs: 6, optimiser: adamw, schedule: one-cycle}
