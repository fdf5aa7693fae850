# @package _global_
# For experiment=ridge. The best of the trials in results/tuning/ridge, on the validation classes of CIFAR-FS.
defaults:
  - override /method: train-train-implicit

shot: 1
lam: 1.0
outer:
  lr: 0.005
steps: 3000  # a task has a third of the images
eval:
  every: 500
