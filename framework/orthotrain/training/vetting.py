"""Refuses, before step 1, a model that would train on something other than what was asked for."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from orthotrain.config import Config, ModelConfig
from orthotrain.distributed.world import World
from orthotrain.errors import UsageError
from orthotrain.masks import DropoutKey
from orthotrain.ops import BUILT_IN_OPS
from orthotrain.registry import Ops, Registry, named_choices
from orthotrain.registry.bound import Function
from orthotrain.training.backprop import autocast, micro_batch_sizes
from orthotrain.training.rehearsing import leaving_no_trace
from orthotrain.training.tap import Tap


def refuse_unsummed_loss(model: nn.Module, ops: Ops, config: Config) -> None:
    """The trainer divides by the number of targets, so a mean would be divided twice."""
    shape = config.model
    if shape._target_ == ModelConfig._target_:
        return
    one, two = (_loss(model, ops, shape, samples) for samples in (1, 2))
    name = f"model._target_={shape._target_}"
    if not (isinstance(one, Tensor) and one.numel() == 1):
        got = f"the shape {tuple(one.shape)}" if isinstance(one, Tensor) else type(one).__name__
        raise UsageError(f"{name} must return its summed loss as one number, but gave {got}.")
    # On random targets no model can do much better than this, for each token.
    chance, tokens = math.log(shape.vocab_size or 1), shape.sequence_length
    over_tokens = tokens >= 16 and 0 < one < chance * math.sqrt(tokens)
    over_samples = 0 < two < 1.25 * one
    if over_tokens or over_samples:
        raise UsageError(
            f"{name} returns a mean loss, where the trainer needs the sum over the targets: it "
            f"gave {float(one):.3g} for {tokens} random tokens, and {float(two):.3g} for those "
            "twice.\nReturn ops.loss(hidden, weight, targets), or use cross_entropy with "
            'reduction="sum".'
        )


def refuse_uncalled_ops(
    model: nn.Module, ops: Ops, tap: Tap, config: Config, world: World, registry: Registry
) -> None:
    """An implementation that was named must run, or the result would credit it with the run."""
    uncalled = {
        op: name
        for op, name in named_choices(config.ops, registry).items()
        # A built-in op's baseline is plain PyTorch, which is also what a model without it runs.
        if not (op in BUILT_IN_OPS and name == BUILT_IN_OPS[op].baseline)
    }
    if config.model.dropout == 0:  # which turns the op off, as a sweep over both settings may
        uncalled.pop("dropout", None)

    def note(op: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        uncalled.pop(op, None)
        fusion, contract = ops.implementations[op], registry.op(op)
        for part in contract.parts_in_use(contract.arguments_in_use(kwargs)):
            # A plugin's fusion may stand in for its own parts.
            if not fusion.declares("ops") and ops.implementations[part].plugin == fusion.plugin:
                uncalled.pop(part, None)
        return function(*args, **kwargs)

    for training in True, False:
        if uncalled:
            with tap.listening(note):
                samples = micro_batch_sizes(config.trainer, world.size)[0]
                _loss(model, ops, config.model, samples, training=training)
    for op, name in uncalled.items():
        why = f"model._target_={config.model._target_} never calls ops.{op}"
        if op == "qkv_rope" and config.model.qk_norm:
            why = "with model.qk_norm=true a norm comes between the projection and RoPE"
        raise UsageError(f"ops.{op}={name} would never run: {why}.\nUse ops.{op}=auto.")


@torch.no_grad()
def _loss(
    model: nn.Module, ops: Ops, shape: ModelConfig, samples: int, *, training: bool = True
) -> Any:
    """What the model returns for copies of one random sample."""
    size, generator = (2, 1, shape.sequence_length), torch.Generator().manual_seed(0)
    sample = torch.randint(shape.vocab_size or 1, size, generator=generator)
    tokens, targets = sample.repeat(1, samples, 1).to(ops.device)
    with leaving_no_trace(model, ops.device), autocast(ops.device, ops.dtype):
        if not training:
            return model.eval()(tokens, targets)
        return model(tokens, targets, key=DropoutKey(0))
