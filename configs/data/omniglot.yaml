# @package _global_
# The rates are ours, tuned on the validation alphabets for this short budget.
data:
  name: omniglot
  rotations: true
steps: 1000
inner:
  steps: 3
outer:
  lr: 0.004
  learn_head: false
eval:
  test_queries: 15
  every: 250
  inner_steps: 5
