# @package _global_
# Learning rate against dropout, two runs at a time. Needs the `sweeps` extra.
defaults:
  - override /hydra/launcher: joblib

hydra:
  mode: MULTIRUN
  launcher:
    n_jobs: 2
  sweeper:
    params:
      optimizer.lr: 1e-3,3e-3
      model.dropout: 0.0,0.1
