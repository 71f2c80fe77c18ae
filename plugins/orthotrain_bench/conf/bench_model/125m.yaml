# @package _global_
# Benchmarks give this size the vocabulary that it is usually trained with: GPT-2's, padded.
model:
  vocab_size: 50304
