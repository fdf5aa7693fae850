# @package _global_
# Table 2 of Bai et al. (2021): train-val at 5/25, 15/15 and 25/5. recipes.yaml says which settings are theirs.
defaults:
  - override /method: train-val
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      column: mini-5w5s,tiered-5w5s
      split_ratio: 0.17,0.5,0.83
