# @package _global_
# Learning rate against dropout.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optimizer.lr: 1e-3,3e-3
      model.dropout: 0.0,0.1
