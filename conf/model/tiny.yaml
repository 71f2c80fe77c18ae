# @package _global_
model:
  layers: 4
  heads: 4
  width: 128
  mlp_width: 352
  sequence_length: 64
trainer:
  batch_size: 12
