# @package _global_
# ProtoNet and R2-D2 from scratch, at the width of the CIFAR-FS figures in R2-D2's 2018 preprint. The other settings are ours.
defaults:
  - override /data: cifar-fs
  - override /recipe: short

data:
  augment: true
model:
  filters: 64
steps: 2500
outer:
  lr: 0.003
  schedule: cosine
  weight_decay: 0.05
eval:
  batch_norm: transductive  # the protocol of the figures in docs/results.md
  test_queries: 1
  every: 250
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: protonet,r2d2
