# @package _global_
# The 5-way miniImageNet recipe of Zhou et al. (2019), whose figures Bai et al. give for train-train.
# Theirs: everything not marked. Their pooling rounds up, which gives 1,152 features against 800 here.
defaults:
  - override /data: mini-imagenet
  - override /method: train-train

train_shot: 15  # a task holds train_shot + 1 images a class here, so one more than theirs
steps: 100000
meta_batch: 5
lam: 0.0001  # ours: the size of the penalty that their code applies, which ignores the λ of their paper
inner:
  optimizer: adam-carried  # theirs passes from task to task; here the tasks of a step run side by side
  lr: 0.001
  steps: 8
  batch: 10
outer:
  optimizer: sgd
  lr: 10000.0  # 1/lam, so change the two together: the first step goes all the way to the mean adapted weights
  schedule: linear
  clip: null
  learn_head: true
eval:
  inner_steps: 50  # on the whole support; theirs are on minibatches
  every: 5000  # ours
checkpoint_every: 1000
