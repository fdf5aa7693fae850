# @package _global_
# On photographs train-train learns faster when each inner step sees new images: one pass, in three minibatches.
inner:
  batch: 10
