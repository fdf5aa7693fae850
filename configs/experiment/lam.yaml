# @package _global_
# The matched arms over λ. All settings are ours.
defaults:
  - override /data: mini-imagenet
  - override /tuned: null  # no arm has settings of its own

inner:
  batch: null
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: train-train,train-train-implicit,train-val
      lam: 0.01,0.1,1,10,100
