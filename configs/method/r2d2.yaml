# @package _global_
# R2-D2 (Bertinetto et al. 2019). recipes.yaml has its training tasks for each data set.
method:
  name: r2d2
  split: holdout
  rule: r2d2
split_ratio: shot
lam: 1.0
