# @package _global_
# The three matched methods over λ, from a tenth of its default to ten times. The inner and solver steps follow it.
defaults:
  - override /data: mini-imagenet
  - override /recipe: short

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: train-train,train-train-implicit,train-val
      lam: 50,150,500,1500,5000
