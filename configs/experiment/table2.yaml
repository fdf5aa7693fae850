# @package _global_
# Table 2 of Bai et al. (2021): train-val with 1, 3 or 5 of each class's 6 images inside. Their 5/25, 15/15 and 25/5 are
# 20/100, 60/60 and 100/20 at our training way of 20. recipes.yaml says which settings are theirs.
defaults:
  - override /method: train-val
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      column: mini-5w5s,tiered-5w5s
      split_ratio: 0.17,0.5,0.83
