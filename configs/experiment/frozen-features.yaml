# @package _global_
# Three methods that train a projection of frozen vectors under the ridge head, beside the vectors alone (`baseline`).
# Give it the data: data=NAME with encoder=dinov2, or data=arrays. Tasks have ten ways, since five are too easy.
defaults:
  - override /recipe: short

way: 10
steps: 400
outer:
  schedule: constant  # so that each validation is that of a shorter run, and one run shows every budget
eval:
  every: 50
  val_episodes: 200
  episodes: 1000
log_every: 100
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: baseline,train-train,train-train-implicit,train-val
      shot: 1,5
      lam: 0.01,0.03,0.1,0.3  # `report` chooses on validation
