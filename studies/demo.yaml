# Every method and stage, on synthetic signs and rain: offline, in under 5 minutes on 2 cores.
# Its figures show that the pipeline works, not which method is best.
study: demo
dataset: {kind: drawn}
drawn: {train: 1400, test: 420}
corruptions: [rain]
train_severities: [5]
seeds: [0, 1, 2]
classifiers: [cnn-bn]
cnn: {width: 8, hidden: 64}
variations: [overlay]
overlay: {iterations: 600, batch_size: 16}
training: {epochs: 4, batch_size: 32, schedule: one-cycle}
search: {samples: 2, steps: 2}
at: {steps: 3}
evaluation: {adaptations: [none, batchnorm]}
