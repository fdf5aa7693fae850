# @package _global_
# The three methods with the exact head over the number of distinct training tasks. Bai et al. predict the largest gap
# when they are few.
defaults:
  - ridge

steps: 500
eval:
  every: 25  # with few tasks, the best checkpoint can come early
hydra:
  sweeper:
    params:
      arm: glob(*-5shot)
      train_tasks: 64,512,null
