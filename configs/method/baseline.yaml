# @package _global_
# Ordinary classification over all training classes, and then a head fitted to each test task (Chen et al. 2019).
method:
  name: baseline
  split: whole
  rule: baseline
  adapt: head
steps: 0
pretrain:
  epochs: 10
model:
  feature_length: 1.0
inner:
  optimizer: ridge
lam: 0.03
