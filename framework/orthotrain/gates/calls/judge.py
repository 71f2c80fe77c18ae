"""Compares a recorded call with its reference, a piece at a time.

The bounds are those of conformance, made from the largest values in the whole call.
"""

import dataclasses
import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orthotrain.gates.calls.context import References
from orthotrain.gates.calls.evaluation import (
    GRADIENT_FACTOR,
    OUTPUT_FACTOR,
    argument_names,
    named_outputs,
    rounding_floor,
    underflow_floor,
)
from orthotrain.gates.calls.own_masks import drawn_mask, under_mask
from orthotrain.gates.calls.recorder import Record
from orthotrain.gates.engine.bounds import is_gradient
from orthotrain.gates.engine.checks import Mismatch
from orthotrain.gates.engine.culprits import Departure
from orthotrain.measures import Measure
from orthotrain.ops.contract import Exact
from orthotrain.ops.inputs import Call
from orthotrain.ops.pieces import Piece, Region, tiles
from orthotrain.registry import Ops, Registry

LEAST_ELEMENTS, MOST_ELEMENTS = 1 << 21, 1 << 26  # in a piece's largest tensor
BYTES_PER_ELEMENT = 128  # what a piece's float64 tensors and their gradients take together
TURNS = 4  # an audit that compares only some pieces takes one in this many


class Judge:
    """Compares recorded calls of `ops` with their references.

    Create it after the pass that made the calls, since it sizes its pieces to fit the memory that
    the pass has freed. With a `turn`, it compares only one in every `TURNS` pieces of a call,
    unless the pieces overlap.
    """

    def __init__(self, ops: Ops, registry: Registry, *, turn: int | None = None) -> None:
        self.ops, self.elements, self.turn = ops, LEAST_ELEMENTS, turn
        if ops.device.type == "cuda":  # on a GPU, small pieces would spend their time on launches
            peak = torch.cuda.max_memory_allocated(ops.device)
            fitting = (peak - torch.cuda.memory_allocated(ops.device)) // BYTES_PER_ELEMENT
            self.elements = min(max(fitting, LEAST_ELEMENTS), MOST_ELEMENTS)
        self.truth = References(registry, ops.device, torch.float64, None)
        self.yardstick = References(registry, ops.device, ops.dtype, None)

    def __call__(self, record: Record, *, may_overflow: bool = False) -> list[Departure]:
        """A measure for each output, and then for each gradient if backward reached the call.

        A call doesn't fail on account of NaN or +inf in its inputs. With `may_overflow`, its
        gradients may also be infinite or NaN, since fp16's loss scaling expects that to happen.
        """
        measures = self.measures(record)
        if not all(measure.holds for measure in measures):
            # The allowance for cancellation takes a second reference, and is seldom needed.
            if not record.op.floors:
                measures = self.measures(record, cancelling=True)
            if any(map(_has_nan_or_infinity, record.call.tensors())):
                measures = [measure for measure in measures if measure.holds]
            overflowed = may_overflow and not _finite(*record.gradients.values())
            if overflowed or not _finite(*record.upstream.values()):
                measures = [measure for measure in measures if not is_gradient(measure.what)]
        return [
            Departure.of(
                measure,
                record.op.name,
                "backward" if is_gradient(measure.what) else "forward",
                record.module,
            )
            for measure in sorted(measures, key=lambda measure: is_gradient(measure.what))
        ]

    def measures(self, record: Record, *, cancelling: bool = False) -> list[Measure]:
        try:
            return list(self._measures(record, cancelling))
        except Mismatch as mismatch:
            return [Measure(str(mismatch), math.inf, 0)]

    def _measures(self, record: Record, cancelling: bool) -> Iterator[Measure]:
        op, call, dtype = record.op, record.call, self.ops.dtype
        if record.error:
            raise Mismatch(record.error)
        chosen = self.ops.implementations
        callees = op.parts if chosen[op.name].declares("ops") else ()
        if any(chosen[name].own_masks for name in (op.name, *callees)):
            mask = drawn_mask(op, record.function, record.as_called(), record.generators)
            call = under_mask(call, mask)
        pieces = partial(op.pieces, call.named(op.reference), self.elements)
        first = list(itertools.islice(pieces(), TURNS))  # enough to see which overlap
        tallies = {
            name: _Tally(name, x, self.elements, sums=_overlap(first, name, x))
            for name, x in _results(record).items()
        }
        limits: dict[str, Measure] = {}
        skips = self.turn is not None and len(first) == TURNS
        skips = skips and not any(tally.sums for tally in tallies.values())
        start, stride = ((self.turn or 0) % TURNS, TURNS) if skips else (0, 1)
        for piece in itertools.islice(pieces(), start, None, stride):
            part, upstream = _cut(record, call, piece)
            yardstick = _results_of(self.yardstick, record, part, upstream)
            _require_alike(record, piece, yardstick)
            exact = self._exactly(record, part, upstream, lambda x: x)
            allowances: dict[str, Any] = dict(op.floors(exact)) if op.floors else {}
            if cancelling and not op.floors:
                nudged = self._exactly(record, part, upstream, _HalfRounding(dtype)).tensors
                allowances = {name: nudged[name] - exact.tensors[name] for name in _floats(nudged)}
            complete = {}  # the results to which no other piece adds
            for name, tally in tallies.items():
                region = _region(piece, name, tally.got)
                tally.add(region, exact.tensors[name], yardstick[name], allowances.get(name))
                if not tally.sums:
                    complete[name] = tally.got[region].double()
            for measure in op.limits(exact, complete):
                earlier = limits.get(measure.what, measure)
                limits[measure.what] = max(earlier, measure, key=lambda one: one.ratio)
            del part, yardstick, exact, allowances, complete  # before the next piece is made
        roundings = rounding_floor(call, dtype)
        for tally in tallies.values():
            measure = tally.measure(dtype, 0 if op.floors else roundings)
            if not skips:
                tally.require_whole()
            yield measure
        yield from limits.values()

    def _exactly(
        self,
        record: Record,
        call: Call,
        upstream: list[Tensor | None],
        nudge: Callable[[Tensor], Tensor],
    ) -> Exact:
        def widen(x: Tensor) -> Tensor:
            widens = x.is_floating_point() and x.itemsize > 1  # FP8 input must stay FP8
            return nudge(x.double()) if widens else x

        dtype = self.ops.dtype
        call = call.map(widen).map(lambda t: torch.float64 if t == dtype else t, torch.dtype)
        upstream = [None if g is None else widen(g) for g in upstream]
        tensors = _results_of(self.truth, record, call, upstream)
        tensors = {name: x for name, x in tensors.items() if isinstance(x, Tensor)}
        return Exact(call.named(record.op.reference), upstream, tensors, dtype)


class _Tally:
    """Compares one tensor of a call with the pieces' results, and keeps only the largest values."""

    def __init__(self, name: str, got: Tensor, elements: int, *, sums: bool) -> None:
        self.name, self.got, self.elements = name, got, elements
        self.sums = sums  # whether the pieces overlap in this tensor
        self._totals: dict[int, Tensor] = {}
        self._largest: list[Tensor] = []
        self._regions: list[Region] = []

    def add(
        self, region: Region, want: Tensor, yardstick: Tensor, allowance: Tensor | float | None
    ) -> None:
        if not self.sums:
            self._note(region, want, yardstick, allowance)
            return
        for index, part in enumerate((want, yardstick, allowance)):
            if part is not None:
                if index not in self._totals:
                    dtype = torch.float32 if index else torch.float64
                    self._totals[index] = torch.zeros_like(self.got, dtype=dtype)
                self._totals[index][region].add_(part)

    def _note(
        self, region: Region, want: Tensor, yardstick: Tensor, allowance: Tensor | float | None
    ) -> None:
        got = self.got[region]
        if not got.numel():
            return
        want = want.double()
        size, error, gap = want.abs(), (want - got).abs_(), (want - yardstick).abs_()
        if got.is_floating_point():  # past the dtype's range, any answer will do
            error.masked_fill_(~(size <= torch.finfo(got.dtype).max), 0)
        error, place = error.nan_to_num_(math.inf, math.inf).flatten().max(0)
        allowance = allowance.abs() if isinstance(allowance, Tensor) else allowance or 0.0
        allowance = allowance if isinstance(allowance, Tensor) else want.new_full((), allowance)
        sizes = (x.nan_to_num_(0, 0, 0).max().double() for x in (gap, size, allowance))
        self._largest.append(torch.stack((error, place.double(), *sizes)))
        self._regions.append(region)

    def require_whole(self) -> None:
        if sum(self.got[region].numel() for region in self._regions) != self.got.numel():
            raise Mismatch(f"{self.name} is {tuple(self.got.shape)}, which its pieces don't tile")

    def measure(self, dtype: torch.dtype, roundings: float) -> Measure:
        for region in tiles(self.got.shape, self.elements) if self.sums else ():
            want, yardstick, *allowance = (x[region] for x in self._totals.values())
            self._note(region, want, yardstick, allowance[0] if allowance else None)
        self._totals.clear()
        if not self._largest:
            return Measure(self.name, 0, 0)
        table = torch.stack(self._largest).cpu()
        error, _, gap, size, allowance = table.amax(0).tolist()
        factor = GRADIENT_FACTOR if is_gradient(self.name) else OUTPUT_FACTOR
        bound = factor * gap + roundings * size + allowance + underflow_floor(dtype)
        measure = Measure(self.name, error, bound if self.got.is_floating_point() else 0)
        if measure.holds:
            return measure
        worst = int(table[:, 0].argmax())
        region = self._regions[worst]
        index = list(np.unravel_index(int(table[worst, 1]), self.got[region].shape))
        for axis, cut in enumerate(region):
            index[axis] += cut.start or 0
        return dataclasses.replace(
            measure, shape=tuple(self.got.shape), index=tuple(map(int, index))
        )


class _HalfRounding:
    """Moves each value by half a rounding, up or down.

    A weight moves the same way in each piece.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.epsilon, self._tensors = torch.finfo(dtype).eps, 0

    def __call__(self, x: Tensor) -> Tensor:
        self._tensors += 1
        generator = torch.Generator(x.device).manual_seed(self._tensors)
        signs = torch.randint(2, x.shape, generator=generator, device=x.device, dtype=x.dtype)
        return signs.sub_(0.5).mul_(self.epsilon).add_(1).mul_(x)


def _results(record: Record) -> dict[str, Tensor]:
    """The tensors that the implementation gave. A gradient that never came counts as zeros."""
    results = {name: y for name, y in record.outputs.items() if isinstance(y, Tensor)}
    for name, x in record.arguments.items():
        if record.upstream and name in record.requiring_grad:
            gradient = record.gradients.get(name)
            results[f"grad {name}"] = torch.zeros_like(x) if gradient is None else gradient
    return results


def _results_of(
    references: Ops, record: Record, call: Call, upstream: list[Tensor | None]
) -> dict[str, Any]:
    learns = record.requiring_grad if record.upstream else ()
    names = iter(argument_names(record.op, call))
    call = call.map(Tensor.clone) if record.op.writes else call
    call = call.map(lambda x: x.detach().requires_grad_(next(names) in learns))
    outputs = named_outputs(getattr(references, record.op.name)(*call.args, **call.kwargs))
    if len(outputs) != len(upstream):
        raise Mismatch(f"it returns {len(upstream)} values, not {len(outputs)}")
    products = []
    for (name, y), g in zip(outputs.items(), upstream, strict=True):
        if g is not None and g.shape != y.shape:
            raise Mismatch(f"{name} is {tuple(g.shape)} where {tuple(y.shape)} was expected")
        if g is not None and y.requires_grad:
            products.append((y * g).sum())
    if products:  # passing `upstream` to backward would import SymPy, which takes seconds
        torch.autograd.backward(products)
    results = dict(outputs)
    for name, x in zip(argument_names(record.op, call), call.tensors(), strict=True):
        if x.requires_grad:
            results[f"grad {name}"] = torch.zeros_like(x) if x.grad is None else x.grad
    return {name: x.detach() if isinstance(x, Tensor) else x for name, x in results.items()}


def _cut(record: Record, call: Call, piece: Piece) -> tuple[Call, list[Tensor | None]]:
    """A piece's arguments, and its part of each upstream gradient."""
    names = iter(record.arguments)
    call = call.map(lambda x: x[piece.regions.get(next(names), ())])
    if piece.changes:
        bound = inspect.signature(record.op.reference).bind_partial(*call.args, **call.kwargs)
        bound.arguments.update(piece.changes)
        call = Call(*bound.args, **bound.kwargs)
    upstream = {name: g[_region(piece, name, g)] for name, g in record.upstream.items()}
    return call, [upstream.get(name) for name in record.outputs]


def _region(piece: Piece, name: str, x: Tensor) -> Region:
    if is_gradient(name):
        return piece.regions.get(name.removeprefix("grad "), ())
    return piece.outputs if x.ndim else ()


def _overlap(pieces: list[Piece], name: str, x: Tensor) -> bool:
    if len(pieces) < 2:
        return False
    cuts = zip(_region(pieces[0], name, x), _region(pieces[1], name, x), x.shape, strict=False)
    spans = ((a.indices(size), b.indices(size)) for a, b, size in cuts)
    return all(max(a[0], b[0]) < min(a[1], b[1]) for a, b in spans)


def _require_alike(record: Record, piece: Piece, expected: dict[str, Any]) -> None:
    """Check the outputs' shapes and dtypes. A scalar may be fp64 where the reference's is fp32."""
    for name, got in record.outputs.items():
        if isinstance(got, Tensor):
            got = got[_region(piece, name, got)[: got.ndim]]
            got = got.float() if got.ndim == 0 and got.dtype == torch.float64 else got
        if _kind(got) != _kind(expected[name]):
            raise Mismatch(f"{name} is {_kind(got)}, not {_kind(expected[name])}")


def _kind(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    return f"{tuple(value.shape)} {value.dtype}".replace("torch.", "")


def _floats(tensors: dict[str, Tensor]) -> list[str]:
    return [name for name, x in tensors.items() if x.is_floating_point()]


def _finite(*tensors: Tensor) -> bool:
    return all(x.isfinite().all() for x in tensors if x.is_floating_point() and x.itemsize > 1)


def _has_nan_or_infinity(x: Tensor) -> bool:
    """Whether an argument has NaN or +inf. An additive mask has -inf on purpose."""
    return x.is_floating_point() and x.itemsize > 1 and not (x < math.inf).all()
