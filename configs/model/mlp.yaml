# @package _global_
# Two hidden layers, as wide as the flattened input but from 40 to 256. model.args.widths=[64,64,64] gives others.
model:
  name: mlp
