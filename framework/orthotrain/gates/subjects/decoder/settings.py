"""The trainer's switches, by the keys that set them on the command line.

The reference combination has none of them: the baseline of each op, fp32, no dropout, and one
eager pass in one process.
"""

from dataclasses import dataclass

from orthotrain.gates.calls.context import precision_of
from orthotrain.gates.engine.checks import Check

DROPOUT = "model.dropout"
ATTENTION_DROPOUT = "model.attention_dropout"
WINDOW = "model.window"
DOCUMENTS = "data.document_masks"
MICRO_BATCH = "trainer.micro_batch_size"
GRAPHS = "trainer.cuda_graphs"
COMPILE = "trainer.compile"
PROCESSES = "trainer.processes"
STRATEGY = "trainer.strategy"
SLOW = COMPILE, PROCESSES
MATHS = DROPOUT, ATTENTION_DROPOUT, WINDOW, DOCUMENTS  # these change the reference too


@dataclass(frozen=True)
class ModelCheck(Check):
    """A check whose settings are the trainer's switches."""

    @property
    def precision(self) -> str:
        return precision_of(self.settings)

    @property
    def fragile(self) -> bool:
        return GRAPHS in self.settings  # a failed capture leaves its stream unusable
