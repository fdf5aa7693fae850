# @package _global_
# The starter set, sized to finish in a minute or two on a laptop.
data:
  name: glyphs
steps: 300
inner:
  steps: 3
outer:
  lr: 0.004
  learn_head: false
eval:
  episodes: 200
  test_queries: 15
  every: 75
  val_episodes: 100
  inner_steps: 5
