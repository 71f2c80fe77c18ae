"""The calls on which attention is compared with its reference, and those that are timed."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from orthotrain.masks import DropoutKey
from orthotrain.ops.contract import Case, Workload
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.ops.properties import AWKWARD_KEYS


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
    **options: Any,
) -> Call:
    batch, heads, queries, dim = shape
    kv_shape = batch, kv_heads or heads, keys or queries, dim
    q, k, v = (
        draw.activation(*sizes, mean=mean, std=std)
        for sizes, mean, std in zip((shape, kv_shape, kv_shape), means, stds, strict=True)
    )
    return Call(q, k, v, p=p, dropout_key=key or (draw.key() if p else None), **options)


def cases() -> Iterator[Case]:
    """Most have heads of 64, since a GPU kernel is compiled anew for each head size."""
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
        "dropout-head-128": {"shape": (1, 2, 131, 128), "p": 0.1},
    }
    for dim in 16, 32, 80, 96, 128, 256:
        medium[f"head-{dim}"] = {"shape": (1, 2, 131, dim)}
    yield from (Case(name, partial(make_call, **how)) for name, how in small.items())
    yield from (
        Case(name, partial(make_call, **how), size="medium") for name, how in medium.items()
    )


def workloads(device: str) -> Iterator[Workload]:
    on_gpu = (64, 6, 256, 64), (16, 12, 1024, 64), (2, 8, 8192, 64), (4, 16, 4096, 128)
    on_cpu = (12, 4, 64, 32), (4, 4, 256, 32), (1, 4, 1024, 64)
    for p in 0.1, 0.0:
        for shape in on_gpu if device == "cuda" else on_cpu:
            batch, heads, length, dim = shape
            flops = 7 * batch * heads * length**2 * dim  # 7 products, each over half the square
            name = f"{batch}x{heads}x{length}x{dim}-p{p:g}"
            yield Workload(name, partial(make_call, shape=shape, p=p), flops=flops)
