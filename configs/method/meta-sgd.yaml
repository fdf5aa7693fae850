# @package _global_
# Meta-SGD (Li et al. 2017): one inner step, at a learned rate for each weight.
method:
  name: meta-sgd
  split: holdout
  rule: meta-sgd
split_ratio: shot
lam: 0.0
inner:
  steps: 1
eval:
  inner_steps: 1
