# @package _global_
# iMAML against Meta-MinibatchProx with recipe=paper, on CIFAR-FS and with a quarter of the recipe's tasks.
defaults:
  - override /data: cifar-fs
  - override /recipe: paper

steps: 1000
eval:
  batch_norm: transductive  # the protocol of the figures in docs/results.md
  test_queries: 1
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: train-train,train-val
