# @package _global_
# Table 1 of Bai et al. (2021): both methods in all eight columns. recipes.yaml says which settings are theirs.
# They train at a higher way, but give no number. Ours is 20 in every column, so the columns of one shot
# share their training, and each scores its weights at its own way.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      column: glob(*)
      method: train-train,train-val
