"""A run in progress, as its listeners and its checkpoints see it."""

from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from orthotrain.config import Config
from orthotrain.hub import Files
from orthotrain.registry import Ops
from orthotrain.runs.result import RunResult
from orthotrain.tokenizer import Tokenizer


@dataclass(kw_only=True)
class Run:
    config: Config  # with the vocabulary, and any shape from `init_from`, filled in
    folder: Path
    ops: Ops
    model: nn.Module  # under FSDP, its parameters are this rank's shards
    tokenizer: Tokenizer
    result: RunResult  # so far
    source_files: Files = field(default_factory=dict)  # what came with the model and the tokenizer

    @property
    def step(self) -> int:
        """The last step taken. At the start it is 0, or the step that the run resumes from."""
        return self.result.steps
