"""`orthotrain bench` and `orthotrain tune`, and their peers."""

from collections.abc import Callable
from typing import Any

import orthotrain
from orthotrain_bench.timed_step import TimedStep

__all__ = ["TimedStep"]


@orthotrain.hookimpl
def orthotrain_config_path() -> str:
    return "pkg://orthotrain_bench.conf"


@orthotrain.hookimpl
def orthotrain_op_peers(
    op: "orthotrain.Op", registry: "orthotrain.Registry"
) -> dict[str, Callable[..., Any]]:
    from orthotrain_bench.op_peers import peers_of  # slow to import

    return peers_of(op.name, registry)


@orthotrain.hookimpl
def orthotrain_step_peers() -> dict[str, TimedStep]:
    from orthotrain_bench.llama import Llama

    return {
        "llama": Llama(),
        "llama-liger": Llama(liger=True),
        "llama-patched": Llama(patched=True),
        "llama-bf16-liger": Llama(liger=True, bf16=True),
        "llama-bf16-patched": Llama(patched=True, bf16=True),
        "llama-compiled": Llama(compiled=True),
        "llama-graphs": Llama(compiled=True, graphs=True),
    }
