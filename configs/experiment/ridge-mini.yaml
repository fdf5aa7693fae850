# @package _global_
# experiment=ridge on miniImageNet, with the λ and rates from CIFAR-FS. Half the side costs a quarter of the time;
# data.size=84 is the standard.
defaults:
  - ridge
  - override /data: mini-imagenet

data:
  size: 42
