# @package _global_
# Tunes the method given by method= on the validation classes: the same space and trials for each. Needs the
# extra `optuna`. The test classes are never scored. For reptile, maml, fomaml and anil, add lam=0.
# For meta-sgd, add lam=0 inner.steps=1.
# With seed=0,1,2 each trial trains all three. The winner is written to OUT/experiment.
# The rates' range is wide, since the methods with a penalty have long features and the others free ones.
defaults:
  - override /data: mini-imagenet
  - override /recipe: short
  - override /hydra/sweeper: optuna

eval:
  test: false
hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize
    n_trials: 30
    n_jobs: 1
    max_failure_rate: 1.0  # a trial that diverges is a result, not the end of the search
    sampler:
      seed: 0
    params:
      lam: tag(log, interval(50, 5000))
      inner.lr: tag(log, interval(0.0001, 0.3))
      inner.steps: range(2, 8)
      outer.lr: tag(log, interval(0.0003, 0.02))
      cg.damping: tag(log, interval(1, 1000))  # the methods without a solver ignore it
