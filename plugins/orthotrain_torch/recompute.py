"""`ops.recompute`: what a block keeps for backward."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from orthotrain import Implementation


def off(block: Callable[..., Any], *args: Any) -> Any:
    return block(*args)


def on(block: Callable[..., Any], *args: Any) -> Any:
    return _checkpoint(block, args)


def selective(block: Callable[..., Any], *args: Any) -> Any:
    return _checkpoint(block, args, context_fn=_SELECTIVE_CONTEXTS)


def _policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """Keep matrix products, and any operator whose name says it is an attention or a projection."""
    name = operator.__name__.partition(".")[0]
    costly = name in ("mm", "addmm") or "attention" in name or "projection" in name
    return CheckpointPolicy.MUST_SAVE if costly else CheckpointPolicy.PREFER_RECOMPUTE


_SELECTIVE_CONTEXTS = partial(create_selective_checkpoint_contexts, _policy)


def _checkpoint(block: Callable[..., Any], args: tuple[Any, ...], **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return block(*args)
    # torch.compile takes only tensors as a checkpoint's arguments, so the rest go by closure.
    others = [None if isinstance(value, Tensor) else value for value in args]
    tensors = [value if isinstance(value, Tensor) else None for value in args]

    def run(*tensors: Tensor | None) -> Any:
        return block(*(o if t is None else t for t, o in zip(tensors, others, strict=True)))

    if not torch.compiler.is_compiling():
        run = _drawing_alike(run)
    # The contract's masks need no generator, but a user's own layer may draw from one. So the
    # generator's state is preserved, except that it can't be read during a graph capture.
    if not torch.compiler.is_compiling() and torch.cuda.is_initialized():
        options["preserve_rng_state"] = not torch.cuda.is_current_stream_capturing()
    return checkpoint(run, *tensors, use_reentrant=False, **options)


def _drawing_alike(run: Callable[..., Any]) -> Callable[..., Any]:
    """Make each later call draw what the first did from Python's and NumPy's generators."""
    first: list[Any] = []

    def call(*tensors: Tensor | None) -> Any:
        now = [random.getstate(), np.random.get_state()]
        if not first:
            first.extend(now)
            return run(*tensors)
        _set_generators(*first)
        try:
            return run(*tensors)
        finally:
            _set_generators(*now)

    return call


def _set_generators(python: Any, numpy: Any) -> None:
    random.setstate(python)
    np.random.set_state(numpy)


IMPLEMENTATIONS = [
    Implementation("recompute", "off", off, priority=10, description="keeps everything"),
    Implementation("recompute", "on", on, description="keeps a block's inputs"),
    Implementation(
        "recompute", "selective", selective, description="also keeps products and attention"
    ),
]
