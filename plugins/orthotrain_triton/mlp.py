"""`ops.mlp=fused`: SwiGLU and its gradient are the epilogues of the products that feed them.

SwiGLU's output isn't kept for backward, whose kernel writes it again.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear

from orthotrain_triton.launching import launch
from orthotrain_triton.products import weight_gradient
from orthotrain_triton.swiglu import activate, differentiate


class Tile(NamedTuple):
    rows: int
    columns: int  # of the hidden layer
    depth: int
    warps: int
    stages: int
    registers: int | None = None


# Tuned on an H100. Each takes under 99 KiB, so two programs can overlap there, and any card fits one.
FORWARD, BACKWARD = Tile(128, 64, 64, 8, 3), Tile(128, 64, 64, 8, 3)
FP32 = Tile(32, 32, 16, 4, 1)


@triton.jit
def _tile(units: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    across = tl.cdiv(units, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, tl.program_id(0) % across * COLUMNS


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    """A tile's left and right columns."""
    return tl.split(tl.permute(tl.reshape(x, x.shape[0], 2, x.shape[1] // 2), 0, 2, 1))


@triton.jit(do_not_specialize=["rows"])
def _forward_kernel(
    x: tl.tensor,  # (rows, width)
    weight: tl.tensor,  # (2 · units, width)
    gate_up: tl.tensor,  # (rows, 2 · units)
    hidden: tl.tensor,  # (rows, units)
    rows: tl.tensor,
    width: tl.tensor,
    units: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, first_unit = _tile(units, ROWS, COLUMNS)
    column = first_unit + tl.arange(0, COLUMNS)[None, :]
    # One product makes both: its columns are this tile's of the gate, and then of up.
    both = tl.arange(0, 2 * COLUMNS)[None, :]
    unit = first_unit + both % COLUMNS
    weights = weight + (both // COLUMNS * units + unit).to(tl.int64) * width
    total = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
    for first in range(0, width, DEPTH):
        k = first + tl.arange(0, DEPTH)
        a = tl.load(x + row * width + k[None, :], (row < rows) & (k[None, :] < width), 0.0)
        b = tl.load(weights + k[:, None], (unit < units) & (k[:, None] < width), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    gate, up = _halves(total.to(x.dtype.element_ty))  # rounded, as backward will read them
    inside = (row < rows) & (column < units)
    tl.store(gate_up + 2 * row * units + column, gate, inside)
    tl.store(gate_up + (2 * row + 1) * units + column, up, inside)
    tl.store(
        hidden + row * units + column, activate(gate.to(tl.float32), up.to(tl.float32)), inside
    )


@triton.jit(do_not_specialize=["rows"])
def _backward_kernel(
    dy: tl.tensor,  # (rows, width)
    down: tl.tensor,  # (width, units)
    gate_up: tl.tensor,
    d_gate_up: tl.tensor,
    hidden: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    units: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, first_unit = _tile(units, ROWS, COLUMNS)
    column = first_unit + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, width, DEPTH):
        k = first + tl.arange(0, DEPTH)
        a = tl.load(dy + row * width + k[None, :], (row < rows) & (k[None, :] < width), 0.0)
        b_at = k[:, None].to(tl.int64) * units + column
        b = tl.load(down + b_at, (column < units) & (k[:, None] < width), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    # Half the columns at a time, to need half the registers.
    halves = _halves(total.to(dy.dtype.element_ty))
    for half in tl.static_range(2):
        unit = first_unit + half * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
        inside, at = (row < rows) & (unit < units), 2 * row * units + unit
        gate = tl.load(gate_up + at, inside).to(tl.float32)
        up = tl.load(gate_up + at + units, inside).to(tl.float32)
        d_gate, d_up = differentiate(halves[half].to(tl.float32), gate, up)
        tl.store(d_gate_up + at, d_gate, inside)
        tl.store(d_gate_up + at + units, d_up, inside)
        tl.store(hidden + row * units + unit, activate(gate, up), inside)


def _launch(kernel: Any, tile: Tile, x: Tensor, *others: Tensor) -> None:
    rows, width, units = x.shape[:-1].numel(), x.shape[-1], others[-1].shape[-1]
    tile = FP32 if x.dtype == torch.float32 else tile
    launch(
        kernel,
        (triton.cdiv(rows, tile.rows) * triton.cdiv(units, tile.columns),),
        x,
        *(tensor.contiguous() for tensor in (x, *others)),
        *(rows, width, units, tile.rows, tile.columns, tile.depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )


@torch.library.custom_op("orthotrain_triton::gated_projection", mutates_args=())
def _project(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Gate and up side by side, and their SwiGLU."""
    outputs = _outputs(x, weight.shape[0] // 2)
    _launch(_forward_kernel, FORWARD, x, weight, *outputs)
    return outputs


@torch.library.custom_op("orthotrain_triton::gated_backward", mutates_args=())
def _project_back(dy: Tensor, down: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of gate and up side by side, and their SwiGLU."""
    outputs = _outputs(dy, down.shape[1])
    _launch(_backward_kernel, BACKWARD, dy, down, gate_up, *outputs)
    return outputs


def _outputs(x: Tensor, units: int) -> tuple[Tensor, Tensor]:
    return x.new_empty((*x.shape[:-1], 2 * units)), x.new_empty((*x.shape[:-1], units))


_project.register_fake(lambda x, weight: _outputs(x, weight.shape[0] // 2))
_project_back.register_fake(lambda dy, down, gate_up: _outputs(dy, down.shape[1]))


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        ctx.gate_up_dtype, ctx.down_dtype = gate_up.dtype, down.dtype
        gate_up, down = gate_up.to(x.dtype), down.to(x.dtype)
        projected, hidden = _project(x, gate_up)
        ctx.save_for_backward(x, projected, gate_up, down)
        return linear(hidden, down)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, projected, gate_up, down = ctx.saved_tensors
        d_projected, hidden = _project_back(dy, down, projected)
        d_down = weight_gradient(dy, hidden, ctx.down_dtype)
        return d_projected @ gate_up, weight_gradient(d_projected, x, ctx.gate_up_dtype), d_down


def mlp(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    y: Tensor = _Mlp.apply(x, gate_up, down)
    return y
