# @package _global_
# The linear regression tasks of Bai et al. (2021). The score is a loss; there is no accuracy.
data:
  name: linear
model:
  name: linear
steps: 300
meta_batch: 32
inner:
  steps: 40
  lr: 0.15
outer:
  lr: 0.02
cg:
  steps: 10
  damping: 0.0
eval:
  queries: 20
  inner_steps: 40
