# @package _global_
# For experiment=ridge. The best trial on the validation classes of CIFAR-FS; docs/results.md lists them all.
defaults:
  - override /method: train-val

shot: 5
lam: 0.1
outer:
  lr: 0.005
