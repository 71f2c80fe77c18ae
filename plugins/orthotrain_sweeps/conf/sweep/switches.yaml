# @package _global_
# Four runs whose loss curves agree, and whose speed and memory don't.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      ops.attention: composed,flash
      ops.recompute: off,on
