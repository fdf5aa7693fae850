method:
  name: train-val
  split: holdout
  rule: implicit
  adapt: all
  args: {}
model:
  name: conv4
  filters: 32
  feature_length: 300.0
  feature_blur: false
  prior_images: 0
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
encoder:
  name: null
  size: null
  fingerprint: null
data:
  name: mini-imagenet
  root: DIR
  lists: null
  cache: data/cache
  size: 84
  crop: null
  channels: 3
  augment: true
  rotations: false
  seed: 0
  holdout: 0.2
  look_beside: true
  first_label: null
  label_column: null
  ignore_columns: null
  class_depth: null
  whole_classes: false
  legacy: false
  dim: 20
  n: 20
  noise: 0.0
  shape: null
  outputs: null
way: 5
shot: 5
train_way: 20
train_shot: null
train_queries: 1
split_ratio: 0.83
lam: 500.0
train_tasks: null
steps: 4000
most_epochs: null
meta_batch: 4
seed: 2
pretrain:
  epochs: 0.0
  most_images: null
  lr: 0.005
  batch: 64
  group: 32
  weight_decay: 0.05
  optimizer: adam
  cosine_scale: null
  augment: shift
inner:
  steps: 3
  lr: 0.0016
  optimizer: sgd
  batch: null
  safeguard: true
outer:
  lr: 0.006
  optimizer: muon
  schedule: linear
  clip: 10.0
  learn_head: false
  weight_decay: 0.05
cg:
  steps: 2
  damping: 0.0
  curvature: hessian
cv:
  folds: null
  train_on: rest
eval:
  episodes: 2000
  val_episodes: 600
  val_way: null
  val_batches: 4
  every: 1000
  queries: 1
  test_queries: 15
  inner_steps: 10
  inner_way: null
  batch_norm: inductive
  seed: 0
  test: true
device: auto
precision: auto
compute:
  chunk: null
  workers: null
  kernels: auto
  cuda_graph: true
  tf32: false
  deterministic: false
out: runs/tables
checkpoint_every: 50
log_every: 25
init_from: null
extend: null
