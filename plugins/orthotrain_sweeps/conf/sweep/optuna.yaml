# @package _global_
# Searches for the lowest validation loss. Needs the `sweeps` extra.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    direction: minimize
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0
    params:
      optimizer.lr: tag(log, interval(1e-4, 1e-2))
      model.dropout: interval(0.0, 0.3)
