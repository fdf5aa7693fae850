# @package _global_
data:
  name: mini-imagenet
  size: 84
  channels: 3
inner:
  lr: 0.02
log_every: 25
