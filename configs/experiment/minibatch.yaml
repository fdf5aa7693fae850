# @package _global_
# A control: train-train with and without inner minibatches. All settings are ours.
defaults:
  - override /data: mini-imagenet
  - override /method: train-train
  - override /recipe: short

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      inner.batch: null,one-pass
