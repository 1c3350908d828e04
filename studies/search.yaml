# Does mat-fast reach MAT's accuracy at MDA's cost? Afterwards, `python -m benchmarks.search
# results/search` compares the searches themselves.
study: search
corruptions: [rain]
train_severities: [5]
seeds: [0, 1, 2]
methods: [vanilla, mda, mat-fast, mat]
variations: [overlay]
training: {epochs: 8}
