# @package _global_
# train-val averaged over folds (Bai et al. 2021, appendix G).
method:
  name: cross-val
  split: folds
  rule: implicit
