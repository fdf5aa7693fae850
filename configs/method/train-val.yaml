# @package _global_
# iMAML (Rajeswaran et al. 2019): adapt on one part, and differentiate the loss on the other implicitly.
method:
  name: train-val
  split: holdout
  rule: implicit
