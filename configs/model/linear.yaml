# @package _global_
model:
  name: linear
