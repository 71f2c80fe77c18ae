"""Faults of the kinds that people's own switches have."""

from contextlib import contextmanager
from functools import partial

import torch._functorch.config
from torch import nn
from torch.nn.functional import gelu
from torch.utils.checkpoint import checkpoint

from orthotrain import Switch
from tests.gates.faulty import in_backward, recomputing
from tests.orthotrain_modules import models


class HandWrittenGelu(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return in_backward(gelu(x), lambda gradient: gradient * self.gain)


def fuse_gelu(model, gain):
    model.blocks[-1].mlp[1] = HandWrittenGelu(gain)


def fused(gain, **options):
    return Switch("fused", model=partial(fuse_gelu, gain=gain), **options)


def lose_the_generator(model):
    for block in model.blocks:
        block.forward = partial(
            checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False
        )


class Recomputed(nn.Module):
    """Is 1% off if it is recomputed while `flag` is on."""

    flag = False

    def forward(self, x):
        return gelu(x) * (1.01 if recomputing() and Recomputed.flag else 1.0)


@contextmanager
def flag_on():
    Recomputed.flag = True
    try:
        yield
    finally:
        Recomputed.flag = False


NEEDS_THREE = [
    Switch("kernel", model=lambda model: model.blocks[0].mlp.__setitem__(1, Recomputed())),
    Switch("flag", context=flag_on),
]


def memory_budget(share):
    return Switch(
        "budget",
        share,
        context=lambda: torch._functorch.config.patch(activation_memory_budget=share),
    )


def slightly_wrong():
    """A subject for the command line."""
    subject = models.tied(layers=1, p=0.0)
    return type(subject)(subject.model, subject.batch, subject.loss, ["checkpoint", fused(1.01)])


def attention_off_by(share, direction):
    """A switch whose attention is off in its output, or in the gradient that it passes back."""

    def attend(plain, q, k, v):
        if direction == "forward":
            return plain(q, k, v) * (1 + share)
        return in_backward(plain(q, k, v), lambda gradient: gradient * (1 + share))

    def patch(model):
        for block in model.blocks:
            block.attend = partial(attend, block.attend)

    return Switch("faulty", model=patch)
