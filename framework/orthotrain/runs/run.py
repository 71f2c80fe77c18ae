"""A run in progress, as its listeners and checkpoints see it, and its result."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, SupportsFloat

import torch
from torch import nn

from orthotrain.config import Config
from orthotrain.errors import Declined, UsageError
from orthotrain.files import Files
from orthotrain.optim import Optimizer
from orthotrain.registry import Ops
from orthotrain.tokenizer import Tokenizer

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
    base: str | None = None  # where the frozen weights are that its checkpoints leave out
    base_checksum: int | None = None  # of all the weights there
    held_checksum: int | None = None  # of the objective's own weights, such as a teacher's
    device: str | None = None
    precision: str | None = None
    processes: int = 1
    cuda_graphs: bool = False
    own_masks: bool = False  # whether an implementation has drawn dropout masks of its own
    exact_resume: bool = True  # False with own masks, which depend on the switches and the device
    versions: dict[str, str] = field(default_factory=dict)  # of Python and the packages that matter
    git_commit: str | None = None  # of the directory that the run was started from
    git_dirty: bool | None = None  # whether a tracked file there differed from that commit
    stopping: str | None = None  # the reason given to `run.stop`, until the run has stopped
    error: str | None = None  # why it was stopped, was declined or failed


def failure_status(error: BaseException) -> Status:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return "declined" if isinstance(error, Declined) else "failed"


_OUR_CURVES = (
    *("train/loss", "train/lr", "train/grad_norm", "train/tokens_seen", "train/loss_scale"),
    *("val/loss", "val/bits_per_byte", "best/val_loss"),
    *("perf/tokens_per_second", "perf/peak_memory_gib", "perf/utilisation"),
)
# The run names the curves under these after a model's own values, its layers, sources and ops.
_OUR_GROUPS = ("losses/", "metrics/", "grad_norm/", "update_norm/", "val/loss/", "audit/")


@dataclass(kw_only=True)
class Run:
    config: Config  # with the vocabulary, and any shape from `init_from`, filled in
    folder: Path
    ops: Ops
    model: nn.Module  # under FSDP, its parameters are this rank's shards
    tokenizer: Tokenizer
    result: RunResult  # so far
    source_files: Files = field(default_factory=dict)  # what came with the model and the tokenizer
    # What `log` was given, until the listeners have heard of it.
    logged: list[tuple[str, float]] = field(default_factory=list, init=False, repr=False)
    optimizer: Optimizer = field(init=False, repr=False)
    stop_reason: str | None = field(default=None, init=False)

    @property
    def step(self) -> int:
        """The last step taken. At the start it is 0, or the step that the run resumes from."""
        return self.result.steps

    def stop(self, reason: str) -> None:
        """End the run after the step in hand. It validates, saves and gets the status `stopped`."""
        self.stop_reason = str(reason)

    def log(self, tag: str, value: SupportsFloat) -> None:
        """Give every listener a scalar of your own, which TensorBoard shows at the current step."""
        if not (isinstance(tag, str) and tag) or tag in _OUR_CURVES or tag.startswith(_OUR_GROUPS):
            raise UsageError(
                f"run.log can't take the tag {tag!r}. It needs a name such as 'probe/accuracy', "
                f"which is none of the run's own curves and is not under {', '.join(_OUR_GROUPS)}."
            )
        try:
            with torch.no_grad():
                self.logged.append((tag, float(value)))
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(f"run.log({tag!r}, ...) needs one number: {error}") from error
