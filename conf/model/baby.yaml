# @package _global_
model:
  layers: 6
  heads: 6
  width: 384
  mlp_width: 1024
  sequence_length: 256
trainer:
  batch_size: 64
  steps: 1500
