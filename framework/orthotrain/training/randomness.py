"""PyTorch's own generators, from which `nn.Dropout` and kernels with their own masks draw."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from orthotrain.masks import GeneratorState


def seed_step(seed: int, step: int, rank: int, device: torch.device) -> None:
    """Make what a step draws depend on nothing that ran before it."""
    digest = hashlib.blake2b(f"{seed} {step} {rank}".encode(), digest_size=8).digest()
    for generator in generators(device):
        generator.manual_seed(int.from_bytes(digest))


def generators(device: torch.device) -> list[torch.Generator]:
    """The CPU's, and then the GPU's if `device` is one."""
    if device.type != "cuda":
        return [torch.default_generator]
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


@contextmanager
def restoring_generators(device: torch.device) -> Iterator[None]:
    state = GeneratorState(device)
    try:
        yield
    finally:
        state.restore()
