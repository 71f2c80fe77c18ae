# @package _global_
# The shape of Qwen3-0.6B. For a smaller tokenizer than Qwen's, set model.vocab_size=null.
model:
  layers: 28
  heads: 16
  kv_heads: 8
  head_dim: 128
  width: 1024
  mlp_width: 3072
  sequence_length: 2048
  vocab_size: 151936
  dropout: 0.0
  qk_norm: true
  rope_theta: 1000000.0
  norm_eps: 1e-6
optimizer:
  lr: 6e-4
trainer:
  batch_size: 4
  steps: 10000 # 82 million tokens
  eval_every: 1000
