# @package _global_
# Any of timm's models: give encoder.name, or type the name after encoder=.
defaults:
  - override /model: projection
