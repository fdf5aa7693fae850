# @package _global_
data:
  name: omniglot
  rotations: true
