# @package _global_
# ANIL (Raghu et al. 2020): MAML in which only the head adapts.
method:
  name: anil
  split: holdout
  rule: unrolled
  adapt: head
lam: 0.0
