"""Preflight's check of a third party's implementations in the run's own model, at its own size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from orthotrain.batch import Batch
from orthotrain.config import Config
from orthotrain.gates.calls.context import OpContext, dtype_of, precision_of
from orthotrain.gates.calls.judge import Judge
from orthotrain.gates.calls.recorder import Record, Recorder
from orthotrain.gates.calls.replay import FOLDER, save_for_replay
from orthotrain.gates.engine.bounds import add_noise
from orthotrain.gates.engine.checks import Abort, Check, Note
from orthotrain.gates.engine.culprits import Departure
from orthotrain.masks import DropoutKey
from orthotrain.model import build_model
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.optim import Optimizer, freeze
from orthotrain.registry import Ops
from orthotrain.registry.bound import Function, Tap
from orthotrain.training.backprop import Backprop, autocast

FP16_LOSS_SCALE = 2.0**12  # low enough that no sound kernel overflows on the way to a gradient


@dataclass(frozen=True)
class FullSize(Check):
    """Trains and validates on one micro-batch of each size, and compares each kind of call once.

    Its settings name every op's implementation, and the precision.
    """

    layer = "conformance"
    watched: frozenset[str]  # the ops whose calls are compared
    samples: tuple[int, ...]  # in each of the run's micro-batches

    @property
    def name(self) -> str:
        return f"{self.layer}/{self.precision}/the-runs-own-size"

    @property
    def precision(self) -> str:
        return precision_of(self.settings)

    def measure(self, context: OpContext) -> Iterator[Departure | Note]:
        try:
            yield from self._measure(context)
        except torch.OutOfMemoryError as error:  # this is not the implementation's fault
            raise Abort(
                "Preflight is out of memory at the run's own size.\nUse a smaller "
                "trainer.micro_batch_size, or set trainer.preflight=false."
            ) from error

    def _measure(self, context: OpContext) -> Iterator[Departure | Note]:
        config, registry, tap = context.config, context.registry, Tap()
        ops = Ops(
            registry,
            {op: context.find(op, self.settings[f"ops.{op}"]) for op in registry.ops},
            device=context.device,
            dtype=dtype_of(self.settings),
            plugins=config.plugins,
            wrap=tap.wrap,
            own_masks=config.trainer.own_masks,
        )
        model, seen = build_model(config.model, ops, seed=config.seed), set()
        add_noise(model, config.seed)
        for weight in (x for x in model.parameters() if x.requires_grad):
            weight.register_post_accumulate_grad_hook(_drop_gradient)

        def is_new(op: str, call: Call) -> bool:
            kind = op, torch.is_grad_enabled(), *map(_kind, tree_leaves((call.args, call.kwargs)))
            new = op in self.watched and kind not in seen
            seen.add(kind)
            return new

        tokens = self.samples[0] * config.model.sequence_length
        scale = FP16_LOSS_SCALE if ops.dtype == torch.float16 else 1.0
        for samples, training in *((n, True) for n in self.samples), (self.samples[0], False):
            batch = _batch_with_extreme_ids(config, samples).to(ops.device)
            recorder = Recorder(registry, ops.device, is_new)
            with recorder.watching(model.train(training), tap):
                if training:  # the key of the run's last samples, which has its largest values
                    first = max(config.trainer.batch_size - samples, 0)
                    key = DropoutKey(config.seed, config.trainer.steps, first_sample=first)
                    Backprop(model, ops.dtype)(batch, key, scale / tokens)
                else:
                    with torch.no_grad(), autocast(ops.device, ops.dtype):
                        model(batch.tokens, batch.targets, **batch.keywords())
            judge = Judge(ops, registry)
            for record in recorder.records:
                found = _judged(record, judge, context)
                yield from found
                if _has_failure(found):
                    return
            recorder.events.clear()
        if any(registry.op(op).writes for op in self.watched):
            yield from _updates(model, ops, tap, is_new, context)


def _updates(
    model: nn.Module, ops: Ops, tap: Tap, is_new: Callable[[str, Call], bool], context: OpContext
) -> list[Departure | Note]:
    """Compares the optimizer's calls in a second step, when its state is no longer zeros.

    Each is judged as it is made, since records of them all would be many times the model's size.
    """
    config, registry = context.config, context.registry
    recorder, judge = Recorder(registry, ops.device, is_new), Judge(ops, registry)
    found: list[Departure | Note] = []

    def judging(op: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        returned = recorder(op, function, args, kwargs)
        for record in recorder.records if not _has_failure(found) else ():
            found.extend(_judged(record, judge, context))
        recorder.events.clear()
        return returned

    def step() -> None:
        for weight in (x for x in model.parameters() if x.requires_grad):
            weight.grad = draw.normal(*weight.shape)
        divisor, skip = (torch.tensor(x, device=ops.device) for x in (3.0, False))
        optimizer.step(divisor=divisor, skip=skip)

    freeze(model, config.optimizer)
    optimizer = Optimizer(model, ops, config.optimizer, registry)
    draw = Inputs(ops.device, ops.dtype, config.seed)
    step()
    with tap.listening(judging):
        step()
    return found


def _judged(record: Record, judge: Judge, context: OpContext) -> list[Departure | Note]:
    """A call's measures. If it fails, it is saved, and a note says where."""
    found: list[Departure | Note] = [*judge(record)]
    if _has_failure(found) and context.folder:
        path = context.folder / FOLDER / f"preflight-{record.op.name}.safetensors"
        found.append(Note(save_for_replay(record, judge.ops, context.config.plugins, path)))
    return found


def _has_failure(found: list[Departure | Note]) -> bool:
    return any(isinstance(one, Departure) and not one.holds for one in found)


def _batch_with_extreme_ids(config: Config, samples: int) -> Batch:
    """A batch from the whole vocabulary, whose samples start with id 0 and end with the last id.

    Under document masks the first sample has one long document and a short one at its very end,
    and the others have many.
    """
    generator = torch.Generator().manual_seed(config.seed)
    vocabulary, length = config.model.vocab_size or 1, config.model.sequence_length
    ids = torch.randint(vocabulary, (2, samples, length), generator=generator)
    ids[..., 0], ids[..., -1] = 0, vocabulary - 1
    if not config.data.document_masks:
        return Batch(*ids)
    starts = torch.rand(samples, length, generator=generator) < length**-0.5
    starts[0] = torch.arange(length) == length - 3
    return Batch(ids[0], ids[1], starts.cumsum(1))


def _kind(value: object) -> object:
    """What tells kinds of call apart: everything but the values in tensors and dropout keys."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.requires_grad
    return value if isinstance(value, bool | int | float | str | torch.dtype) else type(value)


def _drop_gradient(weight: Tensor) -> None:
    weight.grad = None
