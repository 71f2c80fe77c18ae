"""The calls on which attention is compared with its reference, and those that are timed."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orthotrain.masks import DropoutKey
from orthotrain.ops.attention.reference import visible_keys
from orthotrain.ops.contract import Case, Size, Workload
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.ops.properties import AWKWARD_KEYS

_CPU = torch.device("cpu")
Documents = Callable[[Inputs, int, int], Tensor]  # given the batch and the number of keys


def starting_at(
    *starts: Sequence[int], step: int = 1, dtype: torch.dtype = torch.int64
) -> Documents:
    """Documents that begin at these keys, with a sequence for each sample. Ids go up by `step`."""

    def documents(draw: Inputs, batch: int, keys: int) -> Tensor:
        begins = torch.zeros(batch, keys, dtype=torch.int64)
        for row, places in zip(begins, starts, strict=True):
            row[list(places)] = 1
        return ((begins.cumsum(1) - 1) * step).to(draw.device, dtype)

    return documents


def log_normal(mean: float) -> Documents:
    """A stream of documents cut into samples. Their lengths are log-normal, with a sigma of 1."""

    def documents(draw: Inputs, batch: int, keys: int) -> Tensor:
        generator = torch.Generator().manual_seed(draw.seed)  # the same lengths on any device
        lengths = torch.empty(batch * keys).log_normal_(
            math.log(mean) - 0.5, 1, generator=generator
        )
        ends = lengths.ceil().long().cumsum(0)
        ids = torch.searchsorted(ends, torch.arange(batch * keys), right=True)
        return ids.view(batch, keys).to(draw.device)

    return documents


def make_call(
    draw: Inputs,
    *,
    shape: tuple[int, ...] = (1, 2, 131, 64),
    kv_heads: int | None = None,
    keys: int | None = None,
    means: tuple[float, ...] = (0, 0, 0),  # of q, k and v
    stds: tuple[float, ...] = (1, 1, 1),
    p: float = 0.0,
    key: DropoutKey | None = None,
    documents: Documents | None = None,
    token_major: bool = False,  # as the heads of a projection lie
    **options: Any,
) -> Call:
    batch, heads, queries, dim = shape
    kv_shape = batch, kv_heads or heads, keys or queries, dim
    q, k, v = (
        draw.activation(*sizes, mean=mean, std=std)
        for sizes, mean, std in zip((shape, kv_shape, kv_shape), means, stds, strict=True)
    )
    if token_major:
        q, k, v = (
            x.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()
            for x in (q, k, v)
        )
    if documents:
        options["documents"] = documents(draw, batch, kv_shape[2])
    return Call(q, k, v, p=p, dropout_key=key or (draw.key() if p else None), **options)


def cases() -> Iterator[Case]:
    """Most have heads of 64, since a GPU kernel is compiled anew for each head size."""
    yield from _plain_cases()
    yield from _window_and_document_cases()


def _of_size(size: Size, calls: dict[str, dict[str, Any]]) -> Iterator[Case]:
    return (Case(name, partial(make_call, **how), size=size) for name, how in calls.items())


def _plain_cases() -> Iterator[Case]:
    whole_tiles = {"shape": (2, 4, 128, 64), "kv_heads": 2}  # often a fast path of its own
    small: dict[str, dict[str, Any]] = {
        "grouped": {"shape": (2, 4, 67, 64), "kv_heads": 2},
        "causal": {},
        "not-causal": {"causal": False},
        "one-token": {"shape": (3, 2, 1, 64)},
        "one-query": {"shape": (2, 6, 1, 64), "kv_heads": 1, "keys": 131},
        "fewer-queries": {"shape": (1, 2, 37, 64), "keys": 150},
        "more-queries": {"shape": (1, 2, 150, 64), "keys": 19},
        "unequal-not-causal": {"shape": (1, 2, 150, 64), "keys": 37, "causal": False},
        "grouped-not-causal": {"shape": (2, 4, 35, 64), "kv_heads": 2, "causal": False},
        "whole-tiles": whole_tiles,
        "scale": {"scale": 0.3},
        "tiny-scale": {"scale": 1e-8},
        # Padding that enters a sum scores 0, far above every real key.
        "one-past-a-tile": {"shape": (1, 2, 129, 64), "means": (1, -1, 3), "causal": False},
        "large-values": {"stds": (100, -100, 50)},
        "large-constants": {"means": (100, 100, 100), "stds": (0, 0, 0)},
        "very-negative-scores": {"means": (100, -100, 0), "stds": (0, 0, 1)},
        "head-24": {"shape": (1, 2, 67, 24)},
        "dropout": {"shape": (2, 4, 131, 64), "kv_heads": 2, "p": 0.1},
        "dropout-fewer-queries": {"shape": (2, 2, 37, 64), "keys": 150, "p": 0.5},
        "dropout-more-queries": {"shape": (2, 2, 150, 64), "keys": 37, "p": 0.3},
        "dropout-whole-tiles": whole_tiles | {"p": 0.1, "scale": 0.3},
        "dropout-all": {"shape": (1, 2, 19, 64), "p": 1.0},
    }
    for name, key in AWKWARD_KEYS.items():
        small[name] = {"shape": (2, 2, 35, 64), "p": 0.5, "key": key}
    medium: dict[str, dict[str, Any]] = {
        "many-whole-tiles": {"shape": (2, 2, 256, 64)},
        "many-tiles": {"shape": (1, 1, 1031, 64)},
        "many-keys": {"shape": (1, 2, 5, 64), "keys": 4099},
        "many-heads": {"shape": (9, 33, 7, 64), "kv_heads": 11},
        "zero-scale": {"scale": 0.0},
        "dropout-many-tiles": {"shape": (1, 2, 515, 64), "p": 0.1, "causal": False},
        "dropout-many-whole-tiles": {"shape": (2, 2, 512, 64), "kv_heads": 1, "p": 0.1},
        "dropout-many-heads": {"shape": (9, 33, 7, 64), "kv_heads": 11, "p": 0.5},
        # Heads of 128 often have kernels of their own.
        "dropout-head-128": {"shape": (1, 2, 131, 128), "p": 0.1},
        "head-128-fewer-queries": {"shape": (1, 4, 70, 128), "kv_heads": 2, "keys": 600},
        "head-128-more-queries": {"shape": (1, 1, 300, 128), "keys": 37, "p": 0.3},
        "head-128-not-causal": {"shape": (1, 1, 129, 128), "means": (1, -1, 3), "causal": False},
        "head-128-large-values": {"shape": (1, 1, 259, 128), "stds": (100, -100, 50)},
        # A program that takes tile after tile gets at least three, and so reuses its buffers.
        "head-128-many-heads": {"shape": (5, 60, 65, 128), "keys": 9, "causal": False},
    }
    for dim in 16, 32, 72, 80, 96, 128, 256:
        medium[f"head-{dim}"] = {"shape": (1, 2, 131, dim)}
    yield from _of_size("small", small)
    yield from _of_size("medium", medium)
    # One pass may suit such a kernel when the other doesn't, as when d_out has other strides.
    grouped = partial(make_call, shape=(1, 4, 131, 128), kv_heads=2)
    yield Case("head-128-grouped", grouped, size="medium", varied=True)


def _window_and_document_cases() -> Iterator[Case]:
    """Tiles are 32, 64 or 128 tokens long, so the edges fall on those, and one to either side."""
    two, long = (2, 2, 131, 64), (1, 1, 323, 64)
    uneven = starting_at([1, 31, 65, 130], [63, 97, 129])
    cached = {"shape": (2, 4, 37, 64), "kv_heads": 2, "keys": 200}
    small: dict[str, dict[str, Any]] = {
        "window": {"window": 37},
        "window-of-one": {"window": 1},
        "window-of-tiles": {"shape": long, "window": 128},
        "window-past-tiles": {"shape": long, "window": 194},
        "window-of-all-but-one": {"window": 130},
        "window-past-the-length": {"window": 2**40},
        "window-one-query": {"shape": (2, 6, 1, 64), "kv_heads": 1, "keys": 200, "window": 65},
        "window-more-queries": {"shape": (1, 2, 150, 64), "keys": 70, "window": 9},
        "window-dropout": {"shape": (1, 2, 323, 64), "kv_heads": 1, "window": 63, "p": 0.3},
        "documents": {"shape": two, "documents": uneven},
        "documents-on-tiles": {"shape": (1, 1, 384, 64), "documents": starting_at([128, 192])},
        "documents-of-one-token": {"documents": starting_at(range(131))},
        "one-document": {"documents": starting_at([])},
        # Neither 32 bits nor a float tells these ids apart.
        "documents-that-jump": {"documents": _ids_that_jump},
        "documents-int32": {"documents": starting_at([5, 70], step=2**30, dtype=torch.int32)},
        "documents-not-causal": {"shape": two, "documents": uneven, "causal": False},
        "documents-more-queries": {
            "shape": (1, 2, 150, 64),
            "keys": 70,
            "documents": starting_at([9]),
            "causal": False,
        },
        # The highest score of most queries is a hidden one, which must not set the softmax's scale.
        "documents-large-values": {"shape": two, "documents": uneven, "stds": (100, -100, 50)},
        "documents-dropout": {"shape": (2, 1, 259, 64), "documents": log_normal(70), "p": 0.3},
        "window-documents-fewer-queries": {
            **cached,
            "documents": starting_at([70, 170], [163]),
            "window": 50,
            "p": 0.5,
        },
    }
    packed = {"documents": log_normal(300)}
    medium: dict[str, dict[str, Any]] = {
        "window-many-tiles": {"shape": (1, 1, 1031, 64), "window": 300, "p": 0.1},
        "window-head-128": {"shape": (1, 2, 515, 128), "kv_heads": 1, "window": 257},
        "documents-many-tiles": {"shape": (2, 1, 1031, 64), **packed},
        "documents-many-keys": {
            "shape": (2, 2, 5, 64),
            "keys": 4099,
            "documents": starting_at([3], [2050, 4096]),
        },
        "documents-head-128": {"shape": (2, 2, 512, 128), "kv_heads": 1, **packed, "p": 0.1},
    }
    wide = {"shape": (1, 2, 771, 128), "kv_heads": 1}  # each set of arguments is compiled apart
    medium |= {
        "head-128-window-dropout": {**wide, "window": 100, "p": 0.1},
        "head-128-documents": {**wide, **packed},
        "head-128-window-documents": {**wide, **packed, "window": 100},
        "head-128-window-documents-dropout": {**wide, **packed, "window": 100, "p": 0.1},
    }
    both = partial(make_call, shape=(2, 4, 67, 64), kv_heads=2, window=20, documents=log_normal(20))
    yield Case("window-documents", both, varied=True)
    yield from _of_size("small", small)
    yield from _of_size("medium", medium)


def _ids_that_jump(draw: Inputs, batch: int, keys: int) -> Tensor:
    return starting_at([40, 90], step=2**32)(draw, batch, keys) + 2**62


def workloads(device: str) -> Iterator[Workload]:
    on_gpu = (64, 6, 256, 64), (16, 12, 1024, 64), (2, 8, 8192, 64), (4, 16, 4096, 128)
    on_cpu = (12, 4, 64, 32), (4, 4, 256, 32), (1, 4, 1024, 64)
    for p in 0.1, 0.0:
        for shape in on_gpu if device == "cuda" else on_cpu:
            yield _workload(shape, p=p)
    if device == "cuda":
        yield _workload((8, 12, 2048, 64), mean_document=600)
        yield _workload((2, 16, 8192, 128), mean_document=600)
        yield _workload((2, 12, 8192, 64), window=1024)
    else:
        yield _workload((1, 4, 1024, 64), mean_document=150)
        yield _workload((1, 4, 1024, 64), window=128)


def _workload(
    shape: tuple[int, int, int, int],
    *,
    p: float = 0.0,
    window: int | None = None,
    mean_document: int | None = None,
) -> Workload:
    """Documents are the same under any seed, since they decide how much work there is.

    With them or a window the inputs are token-major, the one layout that every peer reads in place.
    """
    batch, heads, length, dim = shape
    name, options, ids = "x".join(map(str, shape)), dict[str, Any](), None
    if window:
        name, options["window"] = f"{name}-window{window}", window
    if mean_document:
        name = f"{name}-documents{mean_document}"
        ids = fixed = log_normal(mean_document)(Inputs(_CPU, torch.float32), batch, length)
        options["documents"] = lambda draw, *_: fixed.to(draw.device)
    first, stop = visible_keys(length, length, window=window, documents=ids)
    scores = heads * int((stop - first).expand(batch, length).sum())
    make = partial(make_call, shape=shape, p=p, token_major=bool(options), **options)
    return Workload(f"{name}-p{p:g}", make, flops=7 * 2 * scores * dim)  # there are 7 products
