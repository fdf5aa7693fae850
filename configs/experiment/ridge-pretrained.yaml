# @package _global_
# The three methods with the exact head, with and without pre-training. Their λ and rate were tuned without it.
defaults:
  - ridge

hydra:
  sweeper:
    params:
      arm: glob(*-5shot)
      pretrain.epochs: 0,10
