"""The settings under `trainer`."""

import re
from dataclasses import dataclass

from orthotrain.config.fields import (
    Section,
    choice,
    import_path,
    require,
    require_at_least,
    require_at_most,
    require_declared_types,
    switch,
)

PRECISIONS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
FP8_OPS = "qkv_rope", "linear", "mlp"  # the projections, which `precision=fp8` sets to `fp8`


@dataclass(kw_only=True)
class TrainerConfig(Section):
    """How long to train, where, and how often to report."""

    steps: int = choice(150, by_value=False)  # optimizer steps; a resume may change this
    pause_at: int | None = switch(None)  # validate, save and end after this step, until a resume
    batch_size: int = choice(12)  # samples in a step, over all processes
    # Samples in a forward pass; a process's share when unset.
    micro_batch_size: int | None = switch(None)
    device: str = switch("auto")  # auto, cpu, cuda or cuda:N
    precision: str = switch("auto")  # auto, fp32, bf16, fp16 or fp8
    compile: bool | str = switch("auto")  # torch.compile the model; auto is false
    # Capture the whole step; auto is true wherever that is safe.
    cuda_graphs: bool | str = switch("auto")
    processes: int = switch(1)  # local processes
    strategy: str = switch("ddp")  # ddp or fsdp, for more than one process
    # Seconds for which a rank on another machine may be silent, before the run fails.
    peer_timeout: float = switch(60.0)
    # Seconds for which a rank waits for the others in one exchange, before the run fails.
    collective_timeout: float = switch(1800.0)
    log_every: int = switch(10)  # steps
    log_layers: bool = switch(False)  # also log the norms of each layer's gradient and update
    eval_every: int = switch(250)  # steps; 0 validates at the end only
    eval_tokens: int = switch(2_000_000)  # the most held-out tokens that a validation covers
    checkpoint_every: int = switch(1000)  # steps; 0 saves at the end only
    checkpoint_minutes: float = switch(5.0)  # also save after this long without; 0 is off
    keep_checkpoints: int = switch(3)  # the newest ones, besides the best
    keep_every: int = switch(0)  # also save at each multiple of this, and keep those; 0 is off
    sample_tokens: int = switch(200)  # of generated text at the end; 0 for none
    preflight: bool = switch(True)  # gate a third party's implementation before training with it
    # Steps between audits of a step's op calls; 0 is off, and auto audits a third party's.
    audit_every: int | str = switch("auto")
    # Let a named implementation draw dropout masks of its own, in place of the contract's.
    own_masks: bool = choice(False)
    profile: bool = switch(False)  # write a profiler trace of a few steps
    # The loss on the first batch past which the run has diverged; from step 1's loss when unset.
    max_loss: float | None = switch(None)
    callbacks: list[str] = choice(factory=list)  # import paths of Callback classes
    listeners: list[str] = switch(factory=list)  # import paths of Listener classes

    @property
    def activations(self) -> str:
        """The precision of the activations, which under fp8 is bf16."""
        return "bf16" if self.precision == "fp8" else self.precision

    def __post_init__(self) -> None:
        require_declared_types("trainer.", self)
        counts = "steps", "pause_at", "batch_size", "micro_batch_size", "processes", "log_every"
        require_at_least(1, "trainer", self, *counts, "eval_tokens", "keep_checkpoints")
        require_at_most(256, "trainer", self, "processes")
        require_at_most(1_000_000, "trainer", self, "sample_tokens")
        for name in "peer_timeout", "collective_timeout":
            seconds = getattr(self, name)
            require(5 <= seconds <= 86400, f"trainer.{name}", seconds, "from 5 to 86400 seconds")
        for name in "steps", "batch_size":
            count = getattr(self, name)
            require(count < 2**32, f"trainer.{name}", count, "below 2**32, to fit a DropoutKey")
        require_at_least(0, "trainer", self, "eval_every", "checkpoint_every", "sample_tokens")
        require_at_least(0, "trainer", self, "checkpoint_minutes", "keep_every")
        for name in "callbacks", "listeners":
            key, classes = f"trainer.{name}", getattr(self, name)
            require(isinstance(classes, list | tuple), key, classes, "a list of import paths")
            vars(self)[name] = paths = [import_path(key, one) for one in classes]
            require(all(isinstance(x, str) for x in paths), key, paths, "a list of import paths")
        every = self.audit_every
        known = every == "auto" or (type(every) is int and every >= 0)
        require(known, "trainer.audit_every", every, "auto, or a number of steps with 0 for off")
        known = re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device) is not None
        require(known, "trainer.device", self.device, "auto, cpu, cuda or cuda:N")
        known = self.precision in ("auto", *PRECISIONS, "fp8")
        require(known, "trainer.precision", self.precision, "auto, fp32, bf16, fp16 or fp8")
        known = self.strategy in ("ddp", "fsdp")
        require(known, "trainer.strategy", self.strategy, "ddp or fsdp")
        for name in "compile", "cuda_graphs":
            value = {"on": True, "off": False}.get(getattr(self, name), getattr(self, name))
            require(value in (True, False, "auto"), f"trainer.{name}", value, "true, false or auto")
            vars(self)[name] = value
