# @package _global_
# Steps of the head alone are cheap, so it takes more and smaller ones. Ours, from miniImageNet's validation classes.
inner:
  steps: 10
  lr: 0.02
eval:
  inner_steps: 10
