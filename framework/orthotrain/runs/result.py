"""How far a run has come, and how it ended."""

from dataclasses import dataclass, field
from typing import Literal

from orthotrain.errors import Declined

Status = Literal[
    "running", "finished", "stopped", "paused", "pruned", "interrupted", "declined", "failed"
]


@dataclass(kw_only=True)
class RunResult:
    """What result.json holds. Losses are in nats per token, and None until they are measured."""

    status: Status = "running"
    steps: int = 0  # taken so far
    tokens_seen: int = 0  # in all those batches
    branch_step: int = 0  # of those, the steps that `branch_from` brought
    branch_sample: int = 0  # the place in the data that the step after them began at
    parameters: int | None = None
    flops: float | None = None  # of all those steps; None for a module that a script gave
    train_loss: float | None = None  # of the last step's batch
    first_loss: float | None = None  # of the first step's batch
    val_loss: float | None = None  # the latest
    val_bits_per_byte: float | None = None  # the latest; None for ids that came with no tokenizer
    source_val_losses: dict[str, float] = field(default_factory=dict)  # the latest, of a mixture
    best_val_loss: float | None = None
    tokens_per_second: float | None = None  # without warm-up, validation and saves
    utilisation: float | None = None  # of the cards' peak matrix throughput, if that is known
    peak_memory_bytes: int | None = None  # of the process that needed the most
    shared: bool = False  # whether other jobs of a sweep had a part in those three figures
    ops: dict[str, str] = field(default_factory=dict)  # each op's implementation
    transforms: list[str] = field(default_factory=list)  # the plugins that changed the model
    held_checksum: int | None = None  # of the modules that the objective holds, such as a teacher
    device: str | None = None
    precision: str | None = None
    processes: int = 1
    cuda_graphs: bool = False
    own_masks: bool = False  # whether an implementation has drawn dropout masks of its own
    exact_resume: bool = True  # False with own masks, which depend on the switches and the device
    versions: dict[str, str] = field(default_factory=dict)  # of Python and the packages that matter
    git_commit: str | None = None  # of the directory that the run was started from
    git_dirty: bool | None = None  # whether a tracked file there differed from that commit
    error: str | None = None  # why it was stopped, was declined or failed


def failure_status(error: BaseException) -> Status:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return "declined" if isinstance(error, Declined) else "failed"
