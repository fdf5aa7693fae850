# @package _global_
# The three arms with every other setting equal, at light and at heavy damping. All settings are ours.
# train-train-implicit against train-val isolates the split, and against train-train the gradient rule.
defaults:
  - override /data: mini-imagenet
  - override /tuned: null  # no arm has settings of its own

inner:
  batch: null  # fresh minibatches may act as a split in disguise
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: train-train,train-train-implicit,train-val
      cg.damping: 5,50
