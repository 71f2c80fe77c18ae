"""Lets a check run the real model without changing anything that training will see."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from orthotrain.training.randomness import restoring_generators


@contextmanager
def leaving_no_trace(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Drop the gradients, and restore whatever a forward pass commonly changes.

    That is PyTorch's generators, and each module's buffers, attributes and own generators.
    """
    with ExitStack() as undo:
        undo.enter_context(restoring_generators(device))
        undo.callback(model.zero_grad)
        for buffer in model.buffers():
            undo.callback(buffer.data.copy_, buffer.detach().clone())
        for module in model.modules():
            for names in vars(module), module._buffers:
                undo.callback(_refill, names, dict(names))
            for value in vars(module).values():
                if isinstance(value, torch.Generator):
                    undo.callback(value.set_state, value.get_state())
                elif type(value) is torch.Tensor and _can_be_written(value):
                    undo.callback(value.data.copy_, value.detach().clone())
        yield


def _can_be_written(x: torch.Tensor) -> bool:
    return x.layout == torch.strided and 0 not in x.stride() and not x.is_inference()


def _refill(names: dict[str, Any], before: dict[str, Any]) -> None:
    names.clear()
    names.update(before)
