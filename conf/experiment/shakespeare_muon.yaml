# @package _global_
# Reaches the validation loss of `shakespeare` on under half as many tokens:
#   orthotrain train experiment=shakespeare_muon data.path=tinyshakespeare.txt
defaults:
  - override /model: baby
model:
  dropout: 0.05
optimizer:
  name: muon
  lr: 4e-3
  schedule: linear
  warmup_steps: 40
  final_lr_fraction: 0.02
  weight_decay: 1.0
trainer:
  batch_size: 32
  steps: 800
  log_every: 50
  eval_every: 0
  sample_tokens: 80
