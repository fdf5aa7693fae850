# @package _global_
defaults:
  - override /data: tiered-imagenet

way: 5
shot: 1
