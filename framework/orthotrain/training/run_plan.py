"""What a run would be and which ops it calls, for tools that study a run without making one."""

from dataclasses import replace
from functools import cached_property

import torch

from orthotrain.batch import Batch
from orthotrain.config import Config
from orthotrain.data import Batches
from orthotrain.masks import DropoutKey
from orthotrain.optim import update_ops
from orthotrain.registry import Registry
from orthotrain.runs.branches import with_trunk_settings
from orthotrain.runs.start import with_source_shape
from orthotrain.system.devices import choose_device
from orthotrain.system.world import World
from orthotrain.training.backprop import autocast
from orthotrain.training.dry_runs import leaving_no_trace, noting_calls
from orthotrain.training.memory import capacity
from orthotrain.training.session import Session


class _Unallocated(Session):
    _allocates = False


class RunPlan:
    """A new run's `config`, `ops` and batches, as a session would have them, and no model.

    `init_from` gives its shape and its defaults, and is unset in `config`, as `resume` is.
    """

    def __init__(self, config: Config, *, registry: Registry | None = None) -> None:
        config = with_source_shape(
            replace(with_trunk_settings(config), resume=None, branch_from=None)
        )
        place = choose_device(config.trainer.device), World()
        self._session = session = _Unallocated(config, registry=registry, place=place)
        self.config, self.ops, self.registry = session.config, session.ops, session.registry
        self.memory_bytes = capacity(session.device)

    def batch(self, step: int) -> Batch:
        """The corpus's batch for `step`, counted from 1."""
        return self._batches.train(step)

    @cached_property
    def _batches(self) -> Batches:
        config, corpus = self.config, self._session.corpus
        return Batches(corpus, config.model, config.trainer.batch_size, config.data_seed)


def ops_called(session: Session) -> dict[str, list[str]]:
    """Each op that a step calls, with the parts that those calls reach, fused or not."""
    ops, registry, backprop = session.ops, session.registry, session.backprop.plain()
    sample = session.batch(1)[:1].to(ops.device)
    with (
        leaving_no_trace(backprop.model, ops.device, backprop.objective),
        noting_calls(ops, registry) as called,
        autocast(ops.device, ops.dtype),
        torch.no_grad(),
    ):
        backprop.forward(sample, key=DropoutKey(0))
    called |= {op: set() for op in update_ops(session.config.optimizer, registry)}
    return {op: list(registry.op(op).parts_in_use(used)) for op, used in called.items()}
