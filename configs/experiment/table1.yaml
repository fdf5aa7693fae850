# @package _global_
# Table 1 of Bai et al. (2021): both methods in all eight columns. Theirs: the tasks, the even split, 2,000 test
# episodes and transductive batch norm. Ours: the budget and every rate. They train at a higher way, but give no number.
# The two methods have equal settings here. With method=train-train, inner.batch=one-pass gives its tuned default.
defaults:
  - override /tuned: null

steps: 125000
eval:
  every: 5000
checkpoint_every: 1000
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      column: glob(*)
      method: train-train,train-val
