# @package _global_
# The matched arms over the number of distinct training tasks; the theory predicts the largest gap when they are few.
# All settings are ours.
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
      train_tasks: 16,64,256,1024,null
