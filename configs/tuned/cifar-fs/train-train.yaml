# @package _global_
# On photographs train-train learns faster when each inner step sees new images.
inner:
  batch: one-pass
