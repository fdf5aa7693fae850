# @package _global_
# The sine waves of Finn et al. (2017), with their network, task size and inner rate. The score is a loss.
defaults:
  - override /model: mlp

data:
  name: sine
shot: 10
train_queries: 10
split_ratio: shot
steps: 2000
meta_batch: 25
lam: 2.0
inner:
  steps: 5
  lr: 0.02
outer:
  lr: 0.003
cg:
  steps: 5
  damping: 1.0
eval:
  queries: 50
  val_batches: 1
  inner_steps: 10
checkpoint_every: 500
log_every: 50
