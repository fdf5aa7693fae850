# One job to each GPU of this machine or, without one, to each core. Needs the extra `joblib`.
defaults:
  - joblib

n_jobs: ${parallel_jobs:}
batch_size: 1
