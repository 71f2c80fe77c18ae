"""Which of a run's implementations preflight and audits look at."""

import inspect

from orthotrain.ops.contract import Op
from orthotrain.registry import Ops, Registry


def third_party(ops: Ops, registry: Registry) -> dict[str, str]:
    """The implementations, by op, that are neither built in nor their op's own reference."""
    return {
        op: one.name
        for op, one in ops.implementations.items()
        if not one.built_in and one.function is not registry.op(op).reference
    }


def ops_to_watch(suspects: dict[str, str], registry: Registry) -> set[str]:
    """The ops whose calls to check.

    Those are the suspects' ops. If one of them runs a whole block, as recompute does, its faults
    may show in any op, so all ops are checked except the optimizer's updates.
    """
    runs_blocks = any(_takes_a_block(registry.op(op)) for op in suspects)
    in_blocks = {name for name, op in registry.ops.items() if runs_blocks and not op.writes}
    return in_blocks | set(suspects)


def _takes_a_block(op: Op) -> bool:
    return next(iter(inspect.signature(op.reference).parameters), "") == "block"
