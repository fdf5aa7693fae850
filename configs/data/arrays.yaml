# @package _global_
# Examples that are arrays of numbers. recipes.yaml has the settings, which encoded pictures share.
defaults:
  - override /model: projection

data:
  name: arrays
