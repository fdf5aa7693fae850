# @package _global_
data:
  name: glyphs
