seed: 0
model:
  _target_: orthotrain.Decoder
  layers: 1
  heads: 1
  kv_heads: null
  head_dim: null
  width: 4
  mlp_width: 4
  sequence_length: 16
  vocab_size: null
  dropout: 0.1
  attention_dropout: null
  qk_norm: false
  tie_embeddings: true
  rope_theta: 10000.0
  norm_eps: 1.0e-05
  options: {}
data:
  path: squares.txt
  tokenizer: bytes
  encoding: utf-8
  bin_dtype: null
  cache_dir: null
optimizer:
  lr: 0.05
  final_lr_fraction: 0.1
  warmup_steps: null
  beta1: 0.9
  beta2: 0.99
  eps: 1.0e-08
  weight_decay: 0.1
  clip_norm: 1.0
trainer:
  steps: 8
  batch_size: 4
  micro_batch_size: null
  device: cpu
  precision: auto
  compile: auto
  cuda_graphs: auto
  processes: 1
  strategy: ddp
  log_every: 1
  eval_every: 3
  eval_tokens: 128
  checkpoint_every: 1000
  keep_checkpoints: 3
  sample_tokens: 0
  preflight: true
  profile: false
ops:
  attention: auto
  dropout: auto
  embedding: auto
  rmsnorm: auto
  rope: auto
  swiglu: auto
  loss: auto
  recompute: auto
  add_norm: auto
  qkv_rope: auto
  mlp: auto
plugins:
  tensorboard:
    enabled: true
    histograms: false
resume: null
init_from: null
