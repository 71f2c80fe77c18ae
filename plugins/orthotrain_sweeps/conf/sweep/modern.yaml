# @package _global_
# The default against `experiment=modern`, on three seeds each.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      experiment: default,modern
      seed: 0,1,2
