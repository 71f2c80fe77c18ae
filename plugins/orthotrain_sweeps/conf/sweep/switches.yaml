# @package _global_
# Four runs whose loss curves agree, and whose speed and memory don't.
plugins:
  sweeps:
    jobs: 1 # so that each figure is that job's own

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      ops.attention: composed,flash
      ops.recompute: off,on
