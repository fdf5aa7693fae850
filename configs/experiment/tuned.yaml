# @package _global_
# The three arms, each with the defaults shipped for it, which are ours. experiment=search finds others.
defaults:
  - override /data: mini-imagenet

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: train-train,train-train-implicit,train-val
