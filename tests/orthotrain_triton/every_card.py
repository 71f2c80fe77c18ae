"""Compiles every Triton kernel for every card, and holds it to that card's shared memory.

    python -m tests.orthotrain_triton.every_card [CAPABILITY ...]

It needs no GPU. The exit status is 1 if a kernel doesn't compile, doesn't fit, or was never tried.
"""

import itertools
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

import orthotrain_triton
from orthotrain import Call, Inputs, rope_tables
from tests.orthotrain_triton.calls import SHARED_MEMORY
from tests.orthotrain_triton.offline import compile_calls, everything

HEAD_SIZES = 16, 32, 64, 128, 256  # any other is padded to the next of these
TENSOR_MEMORY = 512  # columns, on the cards that have any


def attention_at(dim, draw):
    """Each kind of mask and of dropout, and rows that are aligned for bulk copies or not."""

    def call(size=dim, **options):
        qkv = (draw.activation(1, heads, 256, size) for heads in (2, 1, 1))
        return "attention", Call(*qkv, **options)

    dropout = {"p": 0.1, "dropout_key": draw.key()}
    yield call(**dropout, documents=torch.zeros(1, 256, dtype=torch.int64))
    if draw.dtype != torch.float32:  # whose tiles are small, and the same for every call
        yield call()
        yield call(dim - 1, **dropout, window=100)
        with mock.patch("orthotrain_triton.attention.MAX_MASK_BYTES", 0):
            yield call(**dropout)


def rotations_at(dim, draw):
    x, w, tables = draw.activation, draw.weight, rope_tables(16, dim)
    yield "rope", Call(x(1, 16, 16, dim), x(1, 8, 16, dim), *tables)
    norms = {"q_norm": w(dim), "k_norm": w(dim)}
    yield "qkv_rope", Call(x(1, 16, 16), w(32 * dim, 16), *tables, heads=16, kv_heads=8, **norms)


def needs_of(card, dtype, dim):
    """(kernel, bytes of shared memory, columns of tensor memory) of all that one part compiles."""
    draw = Inputs(torch.device("cpu"), dtype)
    calls = itertools.chain(attention_at(dim, draw), rotations_at(dim, draw))
    return [
        (
            f"{kernel.src.fn.__module__}.{kernel.name}",
            kernel.metadata.shared,
            getattr(kernel.metadata, "tmem_size", None) or 0,
        )
        for kernel in compile_calls(card, calls if dim else everything(draw))
    ]


def kernels_to_try(cards):
    """Those whose names end in "kernel". Hopper's own count only where they would be used."""
    root = Path(orthotrain_triton.__file__).parent
    return {
        ".".join([*path.relative_to(root.parent).with_suffix("").parts, name])
        for path in root.rglob("*.py")
        if 90 in cards or "hopper" not in path.relative_to(root).parts
        for name in re.findall(r"\.jit\b[^@]*?\ndef (\w+)\(", path.read_text())
        if name.endswith("kernel")
    }


def main(cards):
    parts = list(itertools.product(cards, (torch.bfloat16, torch.float32), (*HEAD_SIZES, None)))
    faults, untried = [], kernels_to_try(cards)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        running = [pool.submit(needs_of, *part) for part in parts]
        for (card, dtype, dim), future in zip(parts, running, strict=True):
            part = f"sm_{card}, {dtype}, {f'heads of {dim}' if dim else 'the other ops'}"
            if error := future.exception():
                faults.append(f"{part}: {error!r}")
                continue
            names, shared, _ = zip(*future.result(), strict=True)
            untried -= set(names)
            limit = SHARED_MEMORY[card]
            print(f"{part}: {len(names)} kernels, {max(shared):,} of {limit:,} bytes", flush=True)
            faults += [
                f"{part}: {name} needs {size:,} bytes, and {columns} columns of tensor memory"
                for name, size, columns in future.result()
                if size > limit or columns > TENSOR_MEMORY
            ]
    faults += [f"No call reaches {name}." for name in sorted(untried)]
    return "\n".join(faults) or None


if __name__ == "__main__":
    sys.exit(main([int(card) for card in sys.argv[1:]] or list(SHARED_MEMORY)))
