# @package _global_
# The three methods with the exact head, at 1 and 5 shots, each with its own tuned λ and rate. All settings are ours.
defaults:
  - override /data: cifar-fs
  - override /recipe: short
  - override /tuned: null

inner:
  optimizer: ridge
model:
  feature_length: 1.0
meta_batch: 16
steps: 1500
eval:
  batch_norm: transductive  # the protocol of the figures in docs/results.md
  test_queries: 1
  every: 250
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      arm: glob(*)
