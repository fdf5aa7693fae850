# @package _global_
# The three methods with the exact head over λ, on validation only. With outer.lr=0.002,0.005 it is a grid to tune them on.
defaults:
  - ridge

eval:
  test: false
hydra:
  sweeper:
    params:
      arm: glob(*-5shot)
      lam: 0.03,0.1,0.3
