"""The global random generators that a user's code may draw from: PyTorch's, NumPy's and Python's.

Dropout in ops uses none of them, but `nn.Dropout`, `random.random()` and the like do.
"""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


class GeneratorState:
    """The generators of the host and of `device`, as they are now."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._torch = [one.get_state() for one in torch_generators(device)]
        self._numpy: Any = np.random.get_state()
        self._python = random.getstate()

    def restore(self) -> None:
        for generator, state in zip(torch_generators(self.device), self._torch, strict=True):
            generator.set_state(state)
        np.random.set_state(self._numpy)
        random.setstate(self._python)

    def drawn_since(self) -> list[str]:
        """The generators that have moved on from this state, of "Python", "NumPy", "CPU", "GPU"."""
        now = GeneratorState(self.device)
        same = {
            "Python": now._python == self._python,
            "NumPy": all(map(np.array_equal, now._numpy, self._numpy)),
            **dict(zip(("CPU", "GPU"), map(torch.equal, now._torch, self._torch), strict=False)),
        }
        return [name for name, is_same in same.items() if not is_same]

    def rewound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, with each of its calls starting from this state."""

        def call(*args: Any, **kwargs: Any) -> Any:
            self.restore()
            return function(*args, **kwargs)

        return call


@contextmanager
def restoring_generators(device: torch.device) -> Iterator[GeneratorState]:
    state = GeneratorState(device)
    try:
        yield state
    finally:
        state.restore()


def seed_generators(seed: int, device: torch.device) -> None:
    for generator in torch_generators(device):
        generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(int(seed))


def seed_step(seed: int, step: int, stream: int | str, device: torch.device) -> None:
    """Make what a step draws depend on nothing that ran before it.

    `stream` tells apart those who draw in one step: a rank's number, or a name.
    """
    digest = hashlib.blake2b(f"{seed} {step} {stream}".encode(), digest_size=8).digest()
    seed_generators(int.from_bytes(digest), device)


@contextmanager
def seeded(seed: int, step: int, stream: int | str, device: torch.device) -> Iterator[None]:
    """`seed_step` for a while. The caller's own draws then go on where they were."""
    with restoring_generators(device):
        seed_step(seed, step, stream, device)
        yield


def torch_generators(device: torch.device) -> list[torch.Generator]:
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]
