"""`ops.swiglu=fused`. Gate and up are read where they lie, often in one product's halves."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from orthotrain import custom_op
from orthotrain_triton.launching import from_the_end, launch

ELEMENTS, WARPS = 2048, 8  # in a program


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """In half the instructions of `tl.sigmoid`, which takes care over subnormal results."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def _tile(rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    across = tl.cdiv(width, COLUMNS).to(tl.int32)
    row = (from_the_end() // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (from_the_end() % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < width)


@triton.jit
def _read(matrix: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    data, row_stride, column_stride = matrix
    return tl.load(data + row * row_stride + column * column_stride, inside).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def _forward_kernel(
    gate: tl.tuple,
    up: tl.tuple,
    y: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _tile(rows, width, ROWS, COLUMNS)
    g, u = _read(gate, row, column, inside), _read(up, row, column, inside)
    tl.store(y + row * width + column, g * _sigmoid(g) * u, inside)


@triton.jit(do_not_specialize=["rows"])
def _backward_kernel(
    dy: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    d_gate_up: tl.tensor,  # (rows, 2 · width)
    y: tl.tensor,  # None, or where to write forward's output again
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _tile(rows, width, ROWS, COLUMNS)
    g, u = _read(gate, row, column, inside), _read(up, row, column, inside)
    grad, sigmoid = _read(dy, row, column, inside), _sigmoid(g)
    silu = g * sigmoid
    d_gate = d_gate_up + 2 * row * width + column
    tl.store(d_gate, grad * u * (sigmoid + silu * (1 - sigmoid)), inside)
    tl.store(d_gate + width, grad * silu, inside)
    if y is not None:
        tl.store(y + row * width + column, silu * u, inside)


def _launch(kernel: Any, inputs: tuple[Tensor, ...], *outputs: Tensor | None) -> None:
    rows, width = inputs[0].shape[:-1].numel(), inputs[0].shape[-1]
    columns = min(512, triton.next_power_of_2(max(1, width)))
    height = ELEMENTS // columns
    matrices = [(m := x.reshape(rows, width), *m.stride()) for x in inputs]
    grid = (triton.cdiv(rows, height) * triton.cdiv(width, columns),)
    launch(
        kernel, grid, inputs[0], *matrices, *outputs, rows, width, height, columns, num_warps=WARPS
    )


@custom_op("orthotrain_triton::swiglu")
def forward(gate: Tensor, up: Tensor) -> Tensor:
    y = _output(gate, up)
    _launch(_forward_kernel, (gate, up), y)
    return y


@custom_op("orthotrain_triton::swiglu_backward")
def backward(dy: Tensor, gate: Tensor, up: Tensor, with_output: bool) -> tuple[Tensor, Tensor]:
    """The gradients of gate and up side by side, and forward's output if it is asked for."""
    d_gate_up, y = _gradients(dy, gate, up, with_output)
    _launch(_backward_kernel, (dy, gate, up), d_gate_up, y if with_output else None)
    return d_gate_up, y


@forward.register_fake
def _output(gate: Tensor, up: Tensor) -> Tensor:
    return gate.new_empty(gate.shape)


@backward.register_fake
def _gradients(dy: Tensor, gate: Tensor, up: Tensor, with_output: bool) -> tuple[Tensor, Tensor]:
    d_gate_up = gate.new_empty((*gate.shape[:-1], 2 * gate.shape[-1]))
    return d_gate_up, gate.new_empty(gate.shape if with_output else 0)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
    d_gate_up, width = backward(dy, *ctx.saved_tensors, False)[0], dy.shape[-1]
    return d_gate_up[..., :width], d_gate_up[..., width:]


forward.register_autograd(_differentiate, setup_context=_save)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    y: Tensor = forward(gate, up)
    return y
