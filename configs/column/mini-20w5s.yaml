# @package _global_
defaults:
  - override /data: mini-imagenet

way: 20
shot: 5
eval:
  val_way: 5  # as in the 5-way column, so that one training serves both
