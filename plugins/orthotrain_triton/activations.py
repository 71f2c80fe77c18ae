"""The MLP's activations, and `ops.swiglu=fused`.

Gate and up are read through their strides, so the two halves of one matrix product need no copy.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from orthotrain import custom_op
from orthotrain_triton.launching import cdiv, from_the_end, launch, next_power_of_2

ELEMENTS, WARPS = 2048, 8  # of each program


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """This takes half the instructions of `tl.sigmoid`, which also handles subnormal results."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def curve(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """The function that the activation applies to its first input, and that function's slope."""
    if ACTIVATION == "swiglu":
        sigmoid = _sigmoid(x)
        value = x * sigmoid
        slope = sigmoid + value * (1 - sigmoid)
    elif ACTIVATION == "geglu":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        sigmoid = _sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
        value = x * sigmoid
        slope = sigmoid + value * (1 - sigmoid) * (1.5957691216057308 + 0.21406444881780073 * x * x)
    else:
        positive = tl.where(x < 0, 0.0, x)  # `tl.maximum` would hide a NaN
        value, slope = positive * positive, 2 * positive
    return value, slope


@triton.jit
def _tile(rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's rows and columns, and which of their elements are inside the matrix."""
    across = tl.cdiv(width, COLUMNS).to(tl.int32)
    row = (from_the_end() // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (from_the_end() % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < width)


@triton.jit
def read(matrix: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    data, row_stride, column_stride = matrix
    return tl.load(data + row * row_stride + column * column_stride, inside).to(tl.float32)


@triton.jit
def output(inputs: tl.tuple, tile: tl.tuple, ACTIVATION: tl.constexpr) -> tl.tensor:
    value, _ = curve(read(inputs[0], *tile), ACTIVATION)
    if len(inputs) == 2:
        value *= read(inputs[1], *tile)
    return value


@triton.jit
def gradients(inputs: tl.tuple, tile: tl.tuple, ACTIVATION: tl.constexpr) -> tl.tuple:
    """The gradient of each of forward's inputs, and forward's output."""
    grad = read(inputs[0], *tile)
    value, slope = curve(read(inputs[1], *tile), ACTIVATION)
    if len(inputs) == 3:
        up = read(inputs[2], *tile)
        d_inputs, value = (grad * up * slope, grad * value), value * up
    else:
        d_inputs = (grad * slope,)  # type: ignore[assignment]
    return d_inputs, value


@triton.jit(do_not_specialize=["rows"])
def _forward_kernel(
    inputs: tl.tuple,  # gate and up, or up alone
    y: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _tile(rows, width, ROWS, COLUMNS)
    tl.store(y + row * width + column, output(inputs, (row, column, inside), ACTIVATION), inside)


@triton.jit(do_not_specialize=["rows"])
def _backward_kernel(
    inputs: tl.tuple,  # the output's gradient, and then forward's inputs
    d_inputs: tl.tensor,  # (rows, width for each of forward's inputs)
    y: tl.tensor,  # None, or where to write forward's output again
    rows: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _tile(rows, width, ROWS, COLUMNS)
    parts, value = gradients(inputs, (row, column, inside), ACTIVATION)
    for part in tl.static_range(len(parts)):
        tl.store(d_inputs + (len(parts) * row + part) * width + column, parts[part], inside)
    if y is not None:
        tl.store(y + row * width + column, value, inside)


def _launch(kernel: Any, activation: str, inputs: list[Tensor], *outputs: Tensor | None) -> None:
    rows, width = inputs[0].shape[:-1].numel(), inputs[0].shape[-1]
    columns = min(512, next_power_of_2(max(1, width)))
    height = ELEMENTS // columns
    matrices = tuple((m := x.reshape(rows, width), *m.stride()) for x in inputs)
    launch(
        kernel,
        (cdiv(rows, height) * cdiv(width, columns),),
        inputs[0],
        *(matrices, *outputs, rows, width, activation, height, columns),
        num_warps=WARPS,
    )


def forward(activation: str, *inputs: Tensor) -> Tensor:
    y = inputs[0].new_empty(inputs[0].shape)
    _launch(_forward_kernel, activation, [*inputs], y)
    return y


def backward(activation: str, dy: Tensor, *inputs: Tensor, y: Tensor | None = None) -> Tensor:
    """The gradients of the inputs, side by side. Forward's output is written again into `y`."""
    d_inputs = dy.new_empty((*dy.shape[:-1], len(inputs) * dy.shape[-1]))
    _launch(_backward_kernel, activation, [dy, *inputs], d_inputs, y)
    return d_inputs


@custom_op("orthotrain_triton::swiglu")
def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return forward("swiglu", gate, up)


@custom_op("orthotrain_triton::swiglu_backward")
def _swiglu_backward(dy: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return backward("swiglu", dy, gate, up)


@_swiglu.register_fake
def _(gate: Tensor, up: Tensor) -> Tensor:
    return gate.new_empty(gate.shape)


@_swiglu_backward.register_fake
def _(dy: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return dy.new_empty((*dy.shape[:-1], 2 * dy.shape[-1]))


def _save_swiglu(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate_swiglu(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
    d_gate_up, width = _swiglu_backward(dy, *ctx.saved_tensors), dy.shape[-1]
    return d_gate_up[..., :width], d_gate_up[..., width:]


_swiglu.register_autograd(_differentiate_swiglu, setup_context=_save_swiglu)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    y: Tensor = _swiglu(gate, up)
    return y
