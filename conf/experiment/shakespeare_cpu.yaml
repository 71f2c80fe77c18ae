# @package _global_
# Half of `tiny` on a megabyte of text, in about a minute on two CPU cores:
#   orthotrain train experiment=shakespeare_cpu data.path=tinyshakespeare.txt
defaults:
  - override /model: tiny
model:
  layers: 2 # in so short a run, more steps are worth more than more layers
  qk_norm: true
  dropout: 0.0
optimizer:
  name: muon
  options: { momentum: 0.9 }
  lr: 8e-3
  schedule: wsd
  warmup_steps: 20
  decay_fraction: 0.8
  final_lr_fraction: 0.02
trainer:
  batch_size: 32 # Muon's update costs the same at any batch size, and a CPU feels it
  steps: 540
  log_every: 50
  eval_every: 0
  sample_tokens: 80
