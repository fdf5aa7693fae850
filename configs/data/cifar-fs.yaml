# @package _global_
# The rates are ours, tried on miniImageNet shrunk to 32×32.
data:
  name: cifar-fs
  size: 32
  channels: 3
steps: 1000
lam: 0.1
inner:
  steps: 3
  lr: 0.1
outer:
  learn_head: false
eval:
  test_queries: 15
  val_episodes: 300
  inner_steps: 8
log_every: 25
