# @package _global_
# For experiment=ridge. The best of the trials in results/tuning/ridge, on the validation classes of CIFAR-FS.
defaults:
  - override /method: train-val

shot: 1
lam: 0.03
outer:
  lr: 0.002
steps: 3000  # a task has a third of the images
eval:
  every: 500
