# @package _global_
# Prototypical networks (Snell et al. 2017). recipes.yaml has its training tasks for each data set.
method:
  name: protonet
  split: holdout
  rule: protonet
split_ratio: shot
lam: 0.0
