"""Compiles kernels for a card that isn't here, through their real launchers.

Only scripts import this. A test's own process must import no kernel until it uses the interpreter.
"""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from orthotrain import BUILT_IN_OPS, Call, Inputs
from orthotrain_triton import orthotrain_implementations
from orthotrain_triton.hopper.compilers import forcing_gluon
from tests.orthotrain_triton.calls import (
    OPS,
    SHARED_MEMORY,
    WITH_OPTIONS,
    call_of,
    many_classes,
    results,
    wide_mlp,
    with_options,
)


def pretend_card(capability, **more):
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: capability,  # Triton caches a target for each device
            get_current_stream=lambda device: 0,
            **more,
        )
    )


@contextmanager
def compiling_for(capability):
    """Launches on CPU tensors compile, and run nothing. Yields the kernels as they compile."""
    pretend_card(capability)
    compiled, run = [], JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        compiled.append(run(self, *args, warmup=True, **kwargs))

    limit = SHARED_MEMORY[capability]
    with (
        forcing_gluon(True),  # an unknown compiler's kernels can't be gated without the card
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch("orthotrain_triton.attention.shared_memory", return_value=limit),
        mock.patch("orthotrain_triton.low_rank.shared_memory", return_value=limit),
        mock.patch("orthotrain_triton.norms.shared_memory", return_value=limit),
    ):
        yield compiled


def compile_calls(capability, calls):
    """The kernels that these (op, call) pairs launch, forward and backward."""
    functions = {one.op: one.load() for one in orthotrain_implementations() if one.name != "fp8"}
    with compiling_for(capability) as compiled:
        for op, call in calls:
            function = functions[op]
            if BUILT_IN_OPS[op].writes:
                function(*call.args, **call.kwargs)
            else:
                results(function, call)
    return compiled


def widest_norms(draw):
    """The norms whose stages take the most shared memory: rows of 8 KiB, in fp32 and in 16 bits."""
    for rows in draw.weight(2, 2048), draw.activation(2, 4096):
        yield "add_norm", Call(rows, rows, draw.weight(rows.shape[1]), p=0.1, key=draw.key())


def products_for_hopper(draw):
    """The second call of the loss is kept from Gluon, so that both of its products compile."""
    yield "mlp", wide_mlp(draw, rows=3, hidden=8)
    yield "mlp", wide_mlp(draw, rows=3, hidden=512, rank=16)
    yield "loss", many_classes(draw)
    with forcing_gluon(False):
        yield "loss", many_classes(draw)


def everything(draw):
    """Each kernel, with attention and the norms at the sizes that take the most shared memory."""
    yield from ((op, call_of(op, draw)) for op in OPS if op != "attention")
    yield from ((op, with_options(op, draw)) for op in WITH_OPTIONS)
    yield from products_for_hopper(draw)
    yield from options_on_hopper(draw)
    for dim in 64, 128, 256:
        qkv = (draw.activation(1, 2, 128, dim) for _ in "qkv")
        yield "attention", Call(*qkv, p=0.1, dropout_key=draw.key())
    yield from widest_norms(draw)
    for op in "adamw", "muon":
        yield op, next(iter(BUILT_IN_OPS[op].cases())).make(draw)


def widest_heads(draw):
    """Kernels that draw the mask in their loop need the most memory."""
    qkv = (draw.activation(1, 2, 128, 256) for _ in "qkv")
    with mock.patch("orthotrain_triton.attention.MAX_MASK_BYTES", 0):
        yield "attention", Call(*qkv, p=0.1, dropout_key=draw.key())


def hopper(draw):
    qkv = (draw.activation(1, 2, 128, 128) for _ in "qkv")
    documents = torch.zeros(1, 128, dtype=torch.int64)
    yield "attention", Call(*qkv, p=0.1, dropout_key=draw.key(), documents=documents)
    yield from products_for_hopper(draw)


def options_on_hopper(draw):
    yield "mlp", wide_mlp(draw, rows=3, hidden=8, activation="relu2")
    yield "loss", Call(*many_classes(draw).args, cap=15.0)


if __name__ == "__main__":  # python -m tests.orthotrain_triton.offline 89=everything
    for capability, calls in (argument.split("=") for argument in sys.argv[1:]):
        draw = Inputs(torch.device("cpu"), torch.bfloat16)
        for kernel in compile_calls(int(capability), globals()[calls](draw)):
            module = kernel.src.fn.__module__.removeprefix("orthotrain_triton.")
            print(capability, f"{module}.{kernel.name}", kernel.metadata.shared)
