# One job to each GPU of this machine or, without one or with device=cpu, to each core. Needs the extra `joblib`.
defaults:
  - joblib

n_jobs: ${parallel_jobs:${device}}
batch_size: 1
