"""Refuses, before step 1, a model that would train on something other than what was asked for."""

import inspect
import math
from typing import Any

import torch
from torch import nn

from orthotrain.batch import summed_loss
from orthotrain.config import Config, ModelConfig
from orthotrain.distributed.world import World
from orthotrain.errors import UsageError
from orthotrain.masks import DropoutKey
from orthotrain.model import Block
from orthotrain.ops import BUILT_IN_OPS
from orthotrain.optim import update_ops
from orthotrain.registry import Ops, Registry, named_choices
from orthotrain.registry.bound import Function
from orthotrain.training.backprop import autocast, micro_batch_sizes
from orthotrain.training.rehearsing import leaving_no_trace
from orthotrain.training.tap import Tap
from orthotrain.training.unread_settings import UnreadSettings


def try_model(model: nn.Module, ops: Ops, shape: ModelConfig, unread: UnreadSettings) -> None:
    """Run a model that has a class of the user's in it, and see that it keeps to the contract."""
    if ops.documents:
        _refuse_without_documents(model)
    with unread.watching():
        if shape.own_classes:
            _refuse_wrong_signature(model)
            _refuse_unsummed_loss(model, ops, shape)
            if unread.names:
                _loss(model, ops, shape, 1, training=False)
        else:  # our decoder reads all the other settings, as it is built or as it runs
            unread.names = [name for name in unread.names if name.startswith("options.")]
    unread.warn()


def _refuse_wrong_signature(model: nn.Module) -> None:
    try:
        inspect.signature(model.forward).bind(None, None, key=None)
    except TypeError as error:
        raise UsageError(
            f"{type(model).__name__}.forward can't be called as the trainer calls it: {error}.\n"
            "Define it as forward(self, tokens, targets=None, *, key=None)."
        ) from None


def _refuse_without_documents(model: nn.Module) -> None:
    blocks = [module for module in model.modules() if isinstance(module, Block)]
    for module in model, *blocks, *(block.attention for block in blocks):
        try:
            inspect.signature(module.forward).bind_partial(documents=None)
        except TypeError:
            raise UsageError(
                f"This run has document masks, but {type(module).__name__}.forward takes no "
                "`documents`.\nAdd the parameter documents=None, and pass it on to ops.attention."
            ) from None


def _refuse_unsummed_loss(model: nn.Module, ops: Ops, shape: ModelConfig) -> None:
    """The trainer divides by the number of targets, so a mean would be divided twice."""
    one, two = (summed_loss(_loss(model, ops, shape, samples)) for samples in (1, 2))
    name = f"model._target_={shape._target_}"
    # On random targets no model can do much better than this, for each token.
    chance, tokens = math.log(shape.vocab_size or 1), shape.sequence_length
    # A sum is near chance × tokens and doubles with two samples. A mean fails one test or both.
    averages_tokens = tokens >= 16 and 0 < one < chance * math.sqrt(tokens)
    averages_samples = 0 < two < 1.25 * one
    if averages_tokens or averages_samples:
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
    if config.model.dropout == 0:  # the op is then off, which a sweep over both settings may reach
        uncalled.pop("dropout", None)
    for op in update_ops(config.optimizer, registry):
        uncalled.pop(op, None)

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
        caller = f"with these settings, model._target_={config.model._target_}"
        if registry.op(op).writes:
            caller = f"optimizer.name={config.optimizer.name}"
        raise UsageError(
            f"ops.{op}={name} would never run: {caller} never calls ops.{op}.\nUse ops.{op}=auto."
        )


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
