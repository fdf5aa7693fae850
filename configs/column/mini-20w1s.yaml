# @package _global_
defaults:
  - override /data: mini-imagenet

way: 20
shot: 1
eval:
  val_way: 16  # ours: miniImageNet has 16 validation classes
