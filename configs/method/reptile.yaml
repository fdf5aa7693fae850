# @package _global_
# Reptile (Nichol et al. 2018).
method:
  name: reptile
  split: whole
  rule: reptile
lam: 0.0
