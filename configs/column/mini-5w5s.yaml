# @package _global_
defaults:
  - override /data: mini-imagenet

way: 5
shot: 5
