"""When a run captures CUDA graphs, and the graph of its validation."""

from typing import Any

import torch
from torch import Tensor

from orthotrain.batch import Batch
from orthotrain.registry import Ops
from orthotrain.system.graphs import Graphed, python_state, refuse_or_warn
from orthotrain.training.backprop import Backprop


def wants_graphs(setting: bool | str, ops: Ops, obstacle: str | None = None) -> bool:
    """Whether to capture, given `trainer.cuda_graphs`. `obstacle` is a reason why we can't."""
    if setting is False:
        return False
    if ops.device.type != "cuda":
        if setting is True:
            refuse_or_warn("the run is not on a GPU", required=True)
        return False
    for one in ops.implementations.values():
        if not one.capturable:
            obstacle = f"ops.{one.op}={one.name} can't be captured"
    if obstacle:
        refuse_or_warn(obstacle, required=setting is True)
    return not obstacle


class GraphedEvaluation:
    """`Backprop.evaluate` as a graph, for a batch whose kernels take longer to launch."""

    # Of a batch's tokens times the model's width. The graph keeps its memory for the whole run.
    MOST_NUMBERS = 2**23

    def __init__(self, backprop: Backprop, device: torch.device) -> None:
        self.backprop = backprop
        self._batch: Any = None  # made like the batch that is given
        self._graph = Graphed(lambda: backprop.evaluate(self._batch), device, required=False)

    def expect_changes(self) -> None:
        """Other code has had the model since the last batch."""
        self._graph.depends_on(python_state(self.backprop.model, self.backprop.objective))

    def __call__(self, batch: Batch) -> Tensor:
        if self._batch is None or self._batch.layout != batch.layout:
            self._batch = batch.map(torch.empty_like)
            self._graph.start_over()
        self._batch.copy_(batch)
        return self._graph()
