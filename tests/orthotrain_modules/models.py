"""Sound models of the kinds that people bring, each with a batch and a loss."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from orthotrain import Subject

VOCABULARY = 50


def classify(model, batch):
    inputs, labels = batch
    return cross_entropy(model(inputs).float().flatten(0, -2), labels.flatten())


def mean_square(model, batch):
    return model(batch).float().square().mean()


def text(samples=4, length=12):
    return tuple(torch.randint(VOCABULARY, (2, samples, length)))


def mlp(width=32, samples=8, p=0.1):
    layers = [nn.Linear(16, width), nn.ReLU(), nn.Dropout(p), nn.Linear(width, width), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(width, 5))
    return Subject(model, (torch.randn(samples, 16), torch.randint(5, (samples,))), classify)


class Residual(nn.Module):
    def __init__(self, channels, norm):
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.first_norm, self.second_norm = norm(channels), norm(channels)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.relu(self.first_norm(self.first(x)))
        return self.relu(x + self.second_norm(self.second(y)))


def resnet(norm=lambda channels: nn.GroupNorm(2, channels)):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.MaxPool2d(2), Residual(8, norm), Residual(8, norm)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)),
    )
    return Subject(model, (torch.randn(4, 3, 12, 12), torch.randint(5, (4,))), classify)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 16)
        self.lstm = nn.LSTM(16, 24, num_layers=2, dropout=0.2, batch_first=True)
        self.head = nn.Linear(24, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])


def lstm():
    return Subject(Recurrent(), text(), classify)


def encoder(width=32, layers=2, samples=4, length=10):
    """Its last LayerNorm makes this loss nearly constant, so most gradients are cancellations."""
    layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.1, batch_first=True)
    model = nn.Sequential(nn.Linear(8, width), nn.TransformerEncoder(layer, layers))
    return Subject(model, torch.randn(samples, length, 8), mean_square)


class Block(nn.Module):
    """As in GPT-2, with dropout on the attention's probabilities and on each branch."""

    def __init__(self, width, heads, p, mlp=None):
        super().__init__()
        self.heads, self.p, self.dropout = heads, p, nn.Dropout(p)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = mlp or nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def attend(self, q, k, v):
        return scaled_dot_product_attention(
            q, k, v, dropout_p=self.p * self.training, is_causal=True
        )

    def forward(self, x):
        packed = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        mixed = self.attend(*packed.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.out(mixed))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class LanguageModel(nn.Module):
    """Its head is its embedding."""

    def __init__(self, width, blocks, length):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(length, width)
        self.blocks, self.norm = nn.ModuleList(blocks), nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        for table in self.embedding, self.positions:
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens):
        x = self.embedding(tokens) + self.positions.weight[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def tied(width=32, heads=2, layers=2, p=0.1, samples=4, length=12):
    blocks = [Block(width, heads, p) for _ in range(layers)]
    return Subject(LanguageModel(width, blocks, length), text(samples, length), classify)


class Experts(nn.Module):
    """Sends each token to the two best of four."""

    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, 4, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
            for _ in range(4)
        )

    def forward(self, x):
        rows = x.flatten(0, -2)
        gates, chosen = self.router(rows).softmax(-1).topk(2)
        out = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            tokens, slots = torch.where(chosen == index)
            if len(tokens):
                mixed = expert(rows[tokens]) * gates[tokens, slots, None]
                out = out.index_add(0, tokens, mixed.to(out.dtype))
        return out.view_as(x)


def experts():
    blocks = [Block(24, 2, 0.0, Experts(24)) for _ in range(2)]
    return Subject(LanguageModel(24, blocks, 12), text(), classify)


SOUND = {x.__name__: x for x in (mlp, resnet, lstm, encoder, tied, experts)}


def seeded(make, seed=0, **options):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return make(**options)
