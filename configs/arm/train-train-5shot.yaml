# @package _global_
# For experiment=ridge. The best of the trials in results/tuning/ridge, on the validation classes of CIFAR-FS.
defaults:
  - override /method: train-train

shot: 5
lam: 0.1
outer:
  lr: 0.005
