"""Checks passes whose masks aren't the contract's: a kernel's own, or those of `nn.Dropout`.

No bound is widened for such masks. The combination runs as it is, the masks of its forward passes
are read, and the references are run under the same masks.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from orthotrain.errors import Declined
from orthotrain.gates.calls.context import References, chosen_ops, dtype_of
from orthotrain.gates.calls.own_masks import drawn_mask, under_mask
from orthotrain.gates.engine.bounds import Observation, Target
from orthotrain.gates.engine.checks import Mismatch, Note
from orthotrain.gates.engine.settings import Settings
from orthotrain.gates.engine.state import in_backward
from orthotrain.gates.subjects.decoder.context import DecoderContext
from orthotrain.gates.subjects.decoder.passes import Scenario, observe
from orthotrain.gates.subjects.decoder.settings import (
    ATTENTION_DROPOUT,
    COMPILE,
    DROPOUT,
    GRAPHS,
    MICRO_BATCH,
    PROCESSES,
)
from orthotrain.gates.subjects.decoder.targets import allowing_ties, loss_scale, target_from, truth
from orthotrain.gates.subjects.module.draws import NEUTRAL, Draw, Draws, Reader, Replay
from orthotrain.masks import DropoutKey, GeneratorState
from orthotrain.measures import largest
from orthotrain.ops.inputs import Call
from orthotrain.registry.bound import Function

Place = tuple[str, int]  # an op, and the site of its key

MODEL_DRAWS = Note(
    "The model draws from PyTorch's generator, so the references were given the same draws. With "
    "micro-batches, every such mask was made to keep everything. In a real run those masks change "
    "with the micro-batch size and the number of processes, while the masks of ops.dropout don't."
)
UNREADABLE = "the model draws random numbers that can't be read and given to the references"


def own_mask_ops(context: DecoderContext, settings: Settings) -> list[str]:
    """The ops whose implementations draw masks of their own in this combination."""
    p = settings.get(DROPOUT, 0)
    rates = {"attention": settings.get(ATTENTION_DROPOUT, p)}
    chosen = chosen_ops(settings).items()
    return [op for op, name in chosen if rates.get(op, p) and context.find(op, name).own_masks]


def refuse_unreadable(settings: Settings, sources: Sequence[str]) -> None:
    for key in (GRAPHS, COMPILE, PROCESSES) if sources else ():
        if key in settings:
            reason = f"masks other than the contract's can't be read under {key}"
            setting = f"{' and '.join(sources)} with own masks and {key}"
            raise Declined(f"{setting}: {reason}", setting=setting, reason=reason)


def model_draws_numbers(context: DecoderContext, scenario: Scenario) -> bool:
    """Whether the model draws from PyTorch's generator. Raises `Mismatch` on unseeded noise."""

    def look() -> bool:
        ops = context.references(torch.float64)
        model = scenario.build(ops)
        with Reader(ops.device) as reader:
            (seen,) = observe(scenario, model, ops, [1])
        first = truth(context, scenario, 1)["logits"]
        if not reader.draws and largest(seen["logits"] - first) > 1e-6 * largest(first):
            raise Mismatch(
                "the model gives different logits from the same seed, so it can't be compared. "
                "Draw its noise from the key, or from PyTorch's generator."
            )
        return bool(reader.draws)

    return context.own_model and context.cache.get(("draws", repr(scenario)), look)


class OwnMaskRunner:
    """Runs a combination whose kernels or model draw their own masks. `present` says if any do."""

    def __init__(self, context: DecoderContext, scenario: Scenario, settings: Settings) -> None:
        self.context, self.scenario, self.settings = context, scenario, settings
        self.ops = own_mask_ops(context, settings)
        self.in_model = model_draws_numbers(context, scenario)
        self.present = bool(self.ops) or self.in_model

    def notes(self) -> list[Note]:
        return [MODEL_DRAWS] if self.in_model else []

    def observe(self, steps: Sequence[int]) -> Iterator[tuple[Observation, Target]]:
        """For each step, what the combination gave and what it should have given."""
        refuse_unreadable(self.settings, self.ops + ["the model"] * self.in_model)
        context, scenario, dtype = self.context, self.scenario, dtype_of(self.settings)
        scale, recorder = loss_scale(context, scenario, dtype), _MaskRecorder(self.ops)
        ops = context.ops(self.settings, recorder.wrap)
        model = scenario.build(ops)
        for step in steps:
            # Micro-batches draw masks of other shapes than the whole batch does, so both are given
            # masks that keep everything.
            keeps_all = self.in_model and MICRO_BATCH in self.settings
            if keeps_all and self.ops:
                raise Declined("with micro-batches, the model's draws and a kernel's get mixed up")
            watcher = Replay(ops.device, NEUTRAL) if keeps_all else Reader(ops.device)
            recorder.calls = []
            recorder.draws = watcher.draws if isinstance(watcher, Reader) else []
            with watcher if self.in_model else nullcontext():
                (seen,) = observe(
                    scenario, model, ops, [step], switches=self.settings, loss_scale=scale
                )
            if isinstance(watcher, Replay) and not watcher.complete:
                raise Declined(UNREADABLE)
            masks = recorder.masks(context)
            draws: Draws = NEUTRAL if keeps_all else recorder.draws
            exact = partial(self._replay, torch.float64, step, masks, draws)
            derived = target_from(exact(), self._replay(dtype, step, masks, draws), dtype)
            yield seen, allowing_ties(derived, exact, dtype) if context.own_model else derived

    def _replay(
        self, dtype: torch.dtype, step: int, masks: dict[Place, Tensor], draws: Draws
    ) -> Observation:
        context, scenario, waiting = self.context, self.scenario, dict(masks)

        def wrap(op: str, function: Function) -> Function:
            def replayed(*args: Any, **kwargs: Any) -> Any:
                call = Call(*args, **kwargs)
                if (place := _place(op, call)) in waiting:
                    samples, mask = len(call.tensors()[0]), waiting[place]
                    call, waiting[place] = under_mask(call, mask[:samples]), mask[samples:]
                return function(*call.args, **call.kwargs)

            return replayed if op in self.ops else function

        ops = References(context.registry, context.device, dtype, wrap)
        model, scale = scenario.build(ops), loss_scale(context, scenario, dtype)
        replay = Replay(ops.device, draws)
        with sdpa_kernel(SDPBackend.MATH), replay if self.in_model else nullcontext():
            (seen,) = observe(scenario, model, ops, [step], loss_scale=scale)
        if self.in_model and not replay.complete:
            raise Declined(UNREADABLE)
        return seen


class _MaskRecorder:
    """Records each forward call of some ops, so that their masks can be read after the pass.

    Reading takes further calls, which selective recompute would mistake for the model's own.
    """

    def __init__(self, ops: Sequence[str]) -> None:
        self.ops = ops
        self.calls: list[tuple[str, Function, Call, GeneratorState, bool]] = []
        self.draws: list[Draw] = []  # the model's own draws; a kernel's are removed from the list

    def wrap(self, op: str, function: Function) -> Function:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            call, known = Call(*args, **kwargs), len(self.draws)
            if not in_backward():
                before = GeneratorState(call.tensors()[0].device)
                self.calls.append((op, function, call, before, torch.is_grad_enabled()))
            returned = function(*args, **kwargs)
            del self.draws[known:]
            return returned

        return recorded if op in self.ops else function

    def masks(self, context: DecoderContext) -> dict[Place, Tensor]:
        """For each place, the masks of all its calls, one sample after another."""
        found = defaultdict(list)
        for op, function, call, before, requiring_grad in list(self.calls):
            with torch.set_grad_enabled(requiring_grad):
                mask = drawn_mask(context.registry.op(op), function, call, before)
            if mask is not None:
                found[_place(op, call)].append(mask)
        return {place: torch.cat(masks) for place, masks in found.items()}


def _place(op: str, call: Call) -> Place:
    keys = (x for x in tree_leaves((call.args, call.kwargs)) if isinstance(x, DropoutKey))
    return op, next((key.site for key in keys), -1)
