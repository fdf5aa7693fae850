# @package _global_
# The 5-way miniImageNet recipe of Zhou et al. (2019), whose figures Bai et al. give for train-train.
# The values are theirs unless marked. Beyond those, this differs from their code:
# - Their pooling rounds up, which gives 1,152 features against 800 here.
# - Their minibatches are shuffled. Ours hold two images of each class.
# - The initial weights and batch norm's ε are PyTorch's, and the head starts at zero.
# - The weights that are tested are the best on validation.
defaults:
  - override /data: mini-imagenet
  - override /method: train-train
  - override /recipe: short
  - override /tuned: null

train_shot: 15  # a task holds train_shot + 1 images a class here, so one more than theirs
steps: 100000
meta_batch: 5
lam: 0.0001  # ours: their code ignores their paper's λ, and applies 1e-5 to 4e-3, by the size of each tensor
inner:
  # With plain adam, which starts afresh in each task, validation stalls near 51% and the head's weights drift.
  optimizer: adam-carried  # a step's tasks start from one moment here, where theirs passes from each to the next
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
  batch_norm: transductive  # the protocol of the figures in docs/results.md
  test_queries: 1
  inner_steps: 50  # on the whole support; theirs are on minibatches. 15 steps or other rates scored the same
  every: 5000  # ours
checkpoint_every: 1000
