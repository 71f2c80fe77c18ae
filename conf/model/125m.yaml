# @package _global_
model:
  layers: 12
  heads: 12
  width: 768
  mlp_width: 2048
  sequence_length: 1024
trainer:
  batch_size: 16
  steps: 10000 # 164 million tokens
  eval_every: 1000
