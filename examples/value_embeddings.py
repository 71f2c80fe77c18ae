"""Value embeddings: each layer adds an embedding of the token to attention's values. In a clone:

orthotrain train model.block=examples.value_embeddings.ValueBlock
"""

import torch

import orthotrain


class ValueAttention(orthotrain.Attention):
    def __init__(self, config, ops, sites, layer):
        super().__init__(config, ops, sites, layer)
        self.values = torch.nn.Embedding(
            config.vocab_size, config.key_value_heads * config.head_size
        )
        torch.nn.init.zeros_(self.values.weight)  # so that it starts as the plain attention

    def forward(self, x, cos, sin, key, cache, documents=None, *, tokens):
        q, k, v = self.project(x, cos, sin)  # each (batch, heads, tokens, dim)
        extra = self.ops.embedding(tokens, self.values.weight, dtype=v.dtype)
        v = v + extra.unflatten(2, (v.shape[1], -1)).transpose(1, 2)
        return self.attend(q, k, v, key, cache, documents)


class ValueBlock(orthotrain.Block):
    attention_class = ValueAttention
