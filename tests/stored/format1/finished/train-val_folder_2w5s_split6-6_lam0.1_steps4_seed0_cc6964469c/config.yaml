method:
  name: train-val
  split: holdout
  rule: implicit
  adapt: all
model:
  name: conv4
  filters: 2
  _target_: null
  args: {}
  head: null
  adapt: null
  shared: []
  batch_norm: batch
  mean:
  - 0.0
  std:
  - 1.0
data:
  name: folder
  root: store
  lists: null
  cache: cache
  size: 16
  channels: 1
  augment: false
  rotations: false
  seed: 0
  holdout: 0.2
  dim: 20
  n: 20
  noise: 0.0
way: 2
shot: 5
train_way: null
train_shot: null
split_ratio: 0.5
lam: 0.1
train_tasks: null
steps: 4
meta_batch: 2
seed: 0
inner:
  steps: 3
  lr: 0.04
  optimizer: sgd
  batch: null
  safeguard: true
outer:
  lr: 0.002
  optimizer: adam
  schedule: linear
  clip: 10.0
  learn_head: false
cg:
  steps: 2
  damping: 50.0
  curvature: hessian
cv:
  folds: null
  train_on: rest
eval:
  episodes: 4
  val_episodes: 2
  val_way: null
  val_batches: 4
  every: 500
  queries: 1
  inner_steps: 8
  batch_norm: transductive
  seed: 0
  test: true
device: cpu
precision: float64
compute:
  chunk: null
  workers: null
  kernels: auto
  cuda_graph: true
  tf32: false
  deterministic: false
out: finished
checkpoint_every: 2
log_every: 25
init_from: null
