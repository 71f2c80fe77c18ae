"""Lets an op add a micro-batch's gradient to the sum so far, in the kernel that computes it.

The op takes the sum out of `.grad`, adds to it, and returns it as the weight's gradient. Autograd
finds `.grad` empty and puts the sum back with no copy. So every hook that waits for a gradient, as
DDP's and FSDP's do, still runs and finds the sum in its place.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

# Autograd's numbers for the passes under `accumulating`. A GPU's backward runs in another thread.
_passes: set[int] = set()


@contextmanager
def accumulating(*outputs: Tensor) -> Iterator[None]:
    """Ops may `take_gradient` in a backward from these, so a `.grad` may become another tensor."""
    with ExitStack() as stack:

        def begin(_: Tensor) -> None:
            _passes.add(number := torch._C._current_graph_task_id())
            stack.callback(_passes.discard, number)

        for y in outputs:
            stack.enter_context(y.register_hook(begin))  # type: ignore[no-untyped-call, unused-ignore]
        yield


def take_gradient(weight: Tensor | None) -> Tensor | None:
    """For an autograd function's backward: a dense fp32 sum of an input's gradients, or None.

    Given one, add to it in place and return it as that input's gradient.
    """
    if weight is None or torch.compiler.is_compiling():
        return None
    if torch._C._current_graph_task_id() not in _passes:
        return None
    node: Any = torch._C._current_autograd_node()
    ends = [end for end, _ in node.next_functions if getattr(end, "variable", None) is weight]
    total = weight.grad if ends else None
    if type(total) is not Tensor or total.dtype != torch.float32:
        return None
    if total.layout != torch.strided or not total.is_contiguous():
        return None
    on_the_way = node.register_hook, ends[0].register_prehook, ends[0].register_hook
    if weight._backward_hooks or any(map(_has_hooks, on_the_way)):
        # A hook must see this micro-batch's gradient alone. An audit's still sees the real kernels.
        return torch.zeros_like(total)
    weight.grad = None
    return total.detach()  # autograd copies a tensor that anyone else holds


def _has_hooks(register: Callable[..., Any]) -> bool:
    """A node shows its hooks only through the handle of one more."""
    with register(lambda *_: None) as handle:
        return len(handle.hooks_dict_ref()) > 1
