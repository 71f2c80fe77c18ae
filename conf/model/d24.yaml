# @package _global_
# The shape of nanochat at depth 24, without its value embeddings, and trained with Muon as it is.
# For a tokenizer of another size, set model.vocab_size=null.
model:
  layers: 24
  heads: 12
  width: 1536
  mlp_width: 6144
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
  batch_size: 32
  micro_batch_size: 4
  steps: 80000 # 5.2 billion tokens
  eval_every: 1000
