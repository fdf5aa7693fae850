# @package _global_
# The three methods with every other setting equal, on the short budget.
# train-train-implicit against train-val isolates the split, and against train-train the gradient rule.
defaults:
  - override /data: mini-imagenet
  - override /recipe: short

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: train-train,train-train-implicit,train-val
