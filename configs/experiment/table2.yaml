# @package _global_
# Table 2 of Bai et al. (2021): train-val at 5/25, 15/15 and 25/5. Ours: the budget and every rate.
defaults:
  - override /method: train-val

steps: 125000
eval:
  every: 5000
checkpoint_every: 1000
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      column: mini-5w5s,tiered-5w5s
      split_ratio: 0.17,0.5,0.83
