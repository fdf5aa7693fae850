# @package _global_
# Train-train exactly as Bai et al. (2021) write it: train-val without the split.
method:
  name: train-train-implicit
  split: whole
  rule: implicit
