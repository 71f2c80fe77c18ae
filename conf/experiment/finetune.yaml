# @package _global_
# Go on training a model that already knows a lot, without undoing that:
#   orthotrain train experiment=finetune init_from=HuggingFaceTB/SmolLM2-135M data.path=book.txt
model:
  dropout: ${source:dropout}
  attention_dropout: ${source:attention_dropout}
  sequence_length: ${source:sequence_length,512} # 512, or the source's context if that is shorter
optimizer:
  lr: 5e-5
  weight_decay: 0.0 # decay would pull the weights towards zero, and not towards the source's
trainer:
  batch_size: 8
  steps: 200
  eval_every: 50
  eval_tokens: 100000
