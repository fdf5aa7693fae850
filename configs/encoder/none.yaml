# @package _global_
encoder:
  name: null
