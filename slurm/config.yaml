# snakemake --profile slurm

# ---- Your cluster: remove the # and fill in -----------------------------------------------------
default-resources:
  mem_mb: 2000
  # slurm_account: my-account
  # slurm_partition: cpu
# set-resources:                       # if the GPUs are in a partition of their own
#   train_variation: {slurm_partition: gpu}
#   train_classifier: {slurm_partition: gpu}
#   extract_features: {slurm_partition: gpu}
#   search_prior: {slurm_partition: gpu}
#   prepare_adapter: {slurm_partition: gpu}
#   freeze_statistics: {slurm_partition: gpu}
#   evaluate: {slurm_partition: gpu}
# On a cluster without GPUs, set compute.device to cpu in config.yaml.
# -------------------------------------------------------------------------------------------------

executor: slurm
jobs: 50
local-cores: 2
latency-wait: 60

# A job that times out is resubmitted with twice the time limit, and resumes from its checkpoint.
retries: 10

# Jobs that take seconds share one allocation.
groups: [predict=predict, choose_prior=priors, diagnose=diagnose, predict_from_features=readouts]
group-components: [predict=32, priors=32, diagnose=32, readouts=32]

# Works with or without Slurm's accounting database.
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: 10
