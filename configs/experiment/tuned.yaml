# @package _global_
# experiment=matched on the default budget. experiment=search finds other settings for each method.
defaults:
  - override /data: mini-imagenet

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: train-train,train-train-implicit,train-val
