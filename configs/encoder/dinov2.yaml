# @package _global_
# timm's vit_small_patch14_dinov2.lvd142m, at 224 pixels unless encoder.size is set.
defaults:
  - override /model: projection

encoder:
  name: dinov2
