"""Whether a block's activations are kept for backward, or computed again."""

from collections.abc import Callable, Iterator
from typing import Any

from orthotrain.ops.contract import Case, Op
from orthotrain.ops.inputs import Call


def recompute(block: Callable[..., Any], *args: Any) -> Any:
    """Call the block. Implementations differ only in what they keep for backward."""
    return block(*args)


def cases() -> Iterator[Case]:
    yield Case("tanh", lambda draw: Call(lambda x: x.tanh(), draw.activation(3, 5)))


OP = Op(name="recompute", reference=recompute, cases=cases, baseline="off")
