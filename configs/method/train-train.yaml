# @package _global_
# Meta-MinibatchProx (Zhou et al. 2019): the whole task, and the gradient λ(w0 − w*).
method:
  name: train-train
  split: whole
  rule: envelope
