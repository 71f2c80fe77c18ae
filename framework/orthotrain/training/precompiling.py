"""Compiles a run's kernels side by side, where its first step would compile them one by one."""

import logging
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from orthotrain.batch import Batch
from orthotrain.config import OptimizerConfig
from orthotrain.data import Batches
from orthotrain.masks import DropoutKey
from orthotrain.optim import Optimizer
from orthotrain.optim.choosing import BUILT_IN
from orthotrain.registry import Ops, default_registry
from orthotrain.registry.bound import Function
from orthotrain.training.backprop import Backprop, autocast
from orthotrain.training.rehearsing import leaving_no_trace
from orthotrain.training.tap import Tap

log = logging.getLogger(__name__)


def precompile(
    model: nn.Module,
    ops: Ops,
    tap: Tap,
    batches: Batches,
    samples: int,
    optimizer: OptimizerConfig | None = None,
) -> None:
    """Rehearse training and validation on a micro-batch, with kernels compiled instead of run.

    Their outputs are replaced by Gaussian noise, which any model takes for ordinary activations.
    """
    modes = {op: one.precompiling for op, one in ops.implementations.items() if one.precompiling}
    if not modes:
        return

    def with_noise(op: str, function: Function, args: Any, kwargs: Any) -> Any:
        returned = function(*args, **kwargs)
        if op in modes:
            given = {x.untyped_storage().data_ptr() for x in _floats((args, kwargs))}
            for y in _floats(returned):
                if y.untyped_storage().data_ptr() not in given:
                    y.data.normal_()
        return returned

    with ExitStack() as stack:
        for mode in set(modes.values()):
            stack.enter_context(mode())
        stack.enter_context(leaving_no_trace(model, ops.device))
        stack.enter_context(tap.listening(with_noise))
        # The precompiling modes apply only to this thread, so backward has to stay in it.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        try:
            _rehearse(model, ops, batches.train(1)[:samples].to(ops.device), optimizer)
        except Exception as error:  # the noise may be the cause; a real error recurs in step 1
            log.debug("The remaining kernels will compile one at a time: %r", error)
    torch.cuda.empty_cache()  # a captured step has another stream, which can't reuse this memory


def _rehearse(model: nn.Module, ops: Ops, batch: Batch, optimizer: OptimizerConfig | None) -> None:
    Backprop(model, ops.dtype)(batch, DropoutKey(0), 1.0)
    with torch.no_grad(), autocast(ops.device, ops.dtype):
        model.eval()(batch.tokens, batch.targets, **batch.keywords())
    if optimizer and optimizer.name in BUILT_IN:
        divisor, skip = (torch.tensor(x, device=ops.device) for x in (1.0, False))
        Optimizer(model, ops, optimizer, default_registry()).step(divisor, skip, rehearsal=True)


def _floats(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_floating_point()]
