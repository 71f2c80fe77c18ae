# @package _global_
# `baby` on a megabyte of text, in seconds on a GPU:
#   orthotrain train experiment=shakespeare data.path=tinyshakespeare.txt
defaults:
  - override /model: baby
model:
  dropout: 0.2
optimizer:
  lr: 2e-3
  final_lr_fraction: 0.02
  weight_decay: 1.0 # the run makes 15 passes over its text, and would overfit with less
trainer:
  steps: 900
  log_every: 50
  eval_every: 0
  sample_tokens: 80
