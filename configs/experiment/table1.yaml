# @package _global_
# Table 1 of Bai et al. (2021): both methods in all eight columns. recipes.yaml says which settings are theirs.
# They train at a higher way, but give no number. Ours is 20, also in the 20-way columns.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      column: glob(*)
      method: train-train,train-val
