# @package _global_
defaults:
  - override /data: tiered-imagenet

way: 10
shot: 1
eval:
  val_way: 5  # as in the 5-way column, so that one training serves both
