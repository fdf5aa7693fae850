# @package _global_
# First-order MAML.
method:
  name: fomaml
  split: holdout
  rule: first-order
lam: 0.0
