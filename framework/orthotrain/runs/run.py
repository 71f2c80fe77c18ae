"""A run in progress, as its listeners and its checkpoints see it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import SupportsFloat

import torch
from torch import nn

from orthotrain.config import Config
from orthotrain.errors import UsageError
from orthotrain.files import Files
from orthotrain.optim import Optimizer
from orthotrain.registry import Ops
from orthotrain.runs.result import RunResult
from orthotrain.tokenizer import Tokenizer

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
