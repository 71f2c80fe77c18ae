# @package _global_
# Half of `baby` on a megabyte of text, with Muon, in seconds on a GPU:
#   orthotrain train experiment=shakespeare data.path=tinyshakespeare.txt
defaults:
  - override /model: baby
model:
  layers: 3
  qk_norm: true
  dropout: 0.0
optimizer:
  name: muon
  options: { momentum: 0.9 }
  lr: 6e-3
  schedule: linear
  warmup_steps: 80
  final_lr_fraction: 0.02
  weight_decay: 2.0 # the run makes 7 passes over its text, with no dropout
trainer:
  batch_size: 32
  steps: 850
  log_every: 50
  eval_every: 0
  sample_tokens: 80
