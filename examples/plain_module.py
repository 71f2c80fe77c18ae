"""Trains a module that knows nothing of orthotrain: tokens go in, and logits come out. In a clone:

python examples/plain_module.py runs/plain
"""

import sys

import torch
from torch import nn


class CausalConvolutions(nn.Module):
    def __init__(self, vocabulary=256, width=64):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.layers = nn.ModuleList(nn.Linear(3 * width, width) for _ in range(2))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            windows = nn.functional.pad(x, (0, 0, 2, 0)).unfold(1, 3, 1).flatten(2)
            x = x + layer(windows).relu()
        return self.head(x)


if __name__ == "__main__":
    import orthotrain

    torch.manual_seed(0)
    orthotrain.Trainer(orthotrain.Config(), sys.argv[1], model=CausalConvolutions()).fit()
