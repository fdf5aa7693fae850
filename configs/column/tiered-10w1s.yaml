# @package _global_
defaults:
  - override /data: tiered-imagenet

way: 10
shot: 1
