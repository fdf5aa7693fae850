# @package _global_
# MAML (Finn et al. 2017).
method:
  name: maml
  split: holdout
  rule: unrolled
lam: 0.0
