# @package _global_
# The shape of nanochat at depth 12, without its value embeddings, and trained with Muon as it is.
# For a tokenizer of another size, set model.vocab_size=null.
model:
  layers: 12
  heads: 6
  width: 768
  mlp_width: 3072
  sequence_length: 2048
  vocab_size: 32768
  dropout: 0.0
  activation: relu2
  qk_norm: true
  logit_cap: 15
  tie_embeddings: false
optimizer:
  name: muon
trainer:
  batch_size: 64
  micro_batch_size: 16
  steps: 8000 # 1 billion tokens
  eval_every: 1000
