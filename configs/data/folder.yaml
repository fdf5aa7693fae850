# @package _global_
# The rates are those of mini-imagenet.
data:
  name: folder
  size: 84
  channels: 3
steps: 1000
lam: 0.1
inner:
  steps: 3
  lr: 0.04
outer:
  learn_head: false
eval:
  test_queries: 15
  val_episodes: 300
  inner_steps: 8
log_every: 25
