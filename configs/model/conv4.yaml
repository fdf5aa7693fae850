# @package _global_
model:
  name: conv4
