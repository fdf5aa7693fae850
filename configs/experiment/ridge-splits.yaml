# @package _global_
# Table 2 of Bai et al. (2021) with the exact head: 5/25, 15/15 and 25/5, all at the λ and rate that suit 15/15.
defaults:
  - ridge

hydra:
  sweeper:
    params:
      arm: train-val-5shot
      split_ratio: 0.17,0.5,0.83
