# @package _global_
# The three matched methods over the number of distinct training tasks; the theory predicts the largest gap when they are few.
defaults:
  - override /data: mini-imagenet
  - override /recipe: short

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: train-train,train-train-implicit,train-val
      train_tasks: 16,64,256,1024,null
