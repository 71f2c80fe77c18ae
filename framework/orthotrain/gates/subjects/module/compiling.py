"""Reads and clears torch.compile's cache, without the slow import of its machinery."""

import sys

import torch

COMPILED = "CompiledFunctionBackward"  # a compiled graph's node in autograd's graph


def compiled_graphs() -> int:
    """How many graphs were captured since `forget_compiled`."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return int(utilities.counters["stats"]["unique_graphs"]) if utilities else 0


def forget_compiled() -> None:
    """Clear the cache, so that no combination reuses a graph compiled under other switches."""
    if compiled_graphs():
        torch.compiler.reset()
        sys.modules["torch._dynamo.utils"].counters["stats"]["unique_graphs"] = 0
