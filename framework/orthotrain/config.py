"""The settings of a run, as plain dataclasses. Each one refuses a bad value by name.

Each setting is declared as a `switch`, which keeps the maths, or as a `choice`, which is the maths.
"""

import math
import os
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from typing import Any, TypeVar

from orthotrain.errors import UsageError

PRECISIONS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

Value = TypeVar("Value")
_UNSET: Any = MISSING


def switch(default: Value = _UNSET, *, factory: Callable[[], Value] = _UNSET) -> Value:
    """A field that keeps the maths of training, so a resumed run may change it."""
    return _marked(default, factory, must_stay_equal=False)


def choice(
    default: Value = _UNSET, *, factory: Callable[[], Value] = _UNSET, by_value: bool = True
) -> Value:
    """A field that is part of the maths, so a resume with another value is refused.

    `by_value=False` is for one that a resume checks in another way. A corpus, for example, may move
    to another path, as long as it gives the same tokens.
    """
    return _marked(default, factory, must_stay_equal=by_value)


def _marked(default: Value, factory: Any, **metadata: bool) -> Value:
    marked: Value = field(default=default, default_factory=factory, metadata=metadata)
    return marked


def require(holds: bool, key: str, value: object, expected: str) -> None:
    """Refuse the setting `key=value` unless `holds`."""
    if not holds:
        raise UsageError(f"{key}={value} is not valid: it must be {expected}.")


def as_typed(key: str, value: object) -> str:
    """A setting for a message to suggest, which can be pasted into a shell."""
    return f"{key}={shlex.quote(str(value))}"


def require_at_least(least: float, section: str, config: object, *names: str) -> None:
    """Refuse each named field that is set and is not a finite number of at least `least`."""
    for name in names:
        value = getattr(config, name)
        holds = value is None or least <= value < math.inf
        require(holds, f"{section}.{name}", value, f"at least {least}")


@dataclass(kw_only=True)
class ModelConfig:
    """The decoder's shape. The defaults are those of `model=tiny`."""

    _target_: str = choice("orthotrain.Decoder")  # a module class, called as cls(config, ops)
    layers: int = choice(4)
    heads: int = choice(4)  # query heads
    kv_heads: int | None = choice(None)  # key and value heads; `heads` when unset
    head_dim: int | None = choice(None)  # width / heads when unset
    width: int = choice(128)  # of the residual stream
    mlp_width: int = choice(352)  # of the SwiGLU's hidden layer
    sequence_length: int = choice(64)  # tokens in a sample
    vocab_size: int | None = choice(None)  # the tokenizer's when unset
    dropout: float = choice(0.1)  # on the embeddings, and on each attention and MLP output
    # The dropout on attention probabilities; `dropout` when unset.
    attention_dropout: float | None = choice(None)
    qk_norm: bool = choice(False)  # RMSNorm over each head of q and k, before RoPE
    tie_embeddings: bool = choice(True)  # the output projection is the embedding matrix
    rope_theta: float = choice(10000.0)
    norm_eps: float = choice(1e-5)
    options: dict[str, Any] = choice(factory=dict)  # for a `_target_` of your own

    def __post_init__(self) -> None:
        sizes = "layers", "heads", "kv_heads", "head_dim", "width", "mlp_width", "sequence_length"
        require_at_least(1, "model", self, *sizes, "vocab_size", "rope_theta")
        require_at_least(0, "model", self, "norm_eps")
        for name in "dropout", "attention_dropout":
            p = getattr(self, name)
            require(p is None or 0 <= p <= 1, f"model.{name}", p, "between 0 and 1")
        divides = self.heads % self.key_value_heads == 0
        require(divides, "model.kv_heads", self.kv_heads, f"a divisor of model.heads={self.heads}")
        if self.head_dim is None:
            splits = self.width % (2 * self.heads) == 0
            expected = f"a multiple of 2 × model.heads={self.heads}, since RoPE rotates pairs"
            require(splits, "model.width", self.width, expected)
        require(self.head_size % 2 == 0, "model.head_dim", self.head_dim, "even, for RoPE")

    @property
    def key_value_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def attention_p(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout


@dataclass(kw_only=True)
class DataConfig:
    """The corpus. A resume compares its tokens.

    The first three settings each take a string, or a list with one for each source of a mixture.
    Their type is Any because Hydra's schemas have no union of a string and a list.
    """

    # A file or a folder; Python's own help topics when unset.
    path: Any = choice(None, by_value=False)
    # Held-out data; when unset, a folder's val files or else the last tenth of the tokens.
    val_path: Any = choice(None, by_value=False)
    field: Any = choice("text", by_value=False)  # of JSON Lines, or the column of Parquet
    weights: list[float] | None = choice(None)  # each source's share of samples; by size when unset
    tokenizer: str = choice("bytes", by_value=False)  # `bytes`, a tokenizer.json, or a hub name
    encoding: str = choice("utf-8", by_value=False)  # of text files
    # The type of a .bin's ids; uint16 or what the tokenizer needs when unset.
    bin_dtype: str | None = choice(None, by_value=False)
    # Where tokens are cached; $ORTHOTRAIN_CACHE or ~/.cache/orthotrain when unset.
    cache_dir: str | None = switch(None)

    def __post_init__(self) -> None:
        known = self.bin_dtype in (None, "uint8", "uint16", "uint32", "int32", "int64")
        require(known, "data.bin_dtype", self.bin_dtype, "uint8, uint16, uint32, int32 or int64")
        sources = len(self.path) if isinstance(self.path, list | tuple) else 1
        require(sources > 0, "data.path", self.path, "a path, or a list of one or more")
        for name in "path", "val_path", "field":
            value, key = getattr(self, name), f"data.{name}"
            is_list = isinstance(value, list | tuple)
            items = list(value) if is_list else [value]
            may_be_unset = name == "val_path" or (name == "path" and not is_list)
            kinds = (str, int, float, os.PathLike, *[type(None)] * may_be_unset)
            fits = all(isinstance(x, kinds) for x in items) and (
                not is_list or len(items) == sources
            )
            require(fits, key, value, f"a string, or a list of {sources}, one for each source")
            items = [None if item is None else str(item) for item in items]
            setattr(self, name, items if is_list else items[0])
        if (weights := self.weights) is not None:
            fits = len(weights) == sources and all(0 <= x < math.inf for x in weights)
            expected = f"a list of {sources}, one for each of data.path: 0 or more, and not all 0"
            require(fits and any(weights), "data.weights", weights, expected)

    def for_each_source(self, name: str) -> list[Any]:
        """The setting `path`, `val_path` or `field`, as a list with an item for each source."""
        value, sources = getattr(self, name), len(self.path) if isinstance(self.path, list) else 1
        return value if isinstance(value, list) else [value] * sources


@dataclass(kw_only=True)
class OptimizerConfig:
    """AdamW, with a linear warm-up and then a cosine decay."""

    lr: float = choice(1e-3)  # the peak learning rate
    final_lr_fraction: float = choice(0.1)  # of the peak, reached at the last step
    warmup_steps: int | None = choice(None)  # a tenth of the run, and at most 100, when unset
    beta1: float = choice(0.9)
    beta2: float = choice(0.99)
    eps: float = choice(1e-8)
    weight_decay: float = choice(0.1)  # on matrices only
    clip_norm: float = choice(1.0)  # the largest global gradient norm; 0 turns clipping off

    def __post_init__(self) -> None:
        names = "lr", "final_lr_fraction", "warmup_steps", "eps", "weight_decay", "clip_norm"
        require_at_least(0, "optimizer", self, *names)
        require(self.lr < 1e38, "optimizer.lr", self.lr, "below 1e38, to fit in fp32")
        fraction, expected = self.final_lr_fraction, "below 1e38 / optimizer.lr, to fit in fp32"
        require(self.lr * fraction < 1e38, "optimizer.final_lr_fraction", fraction, expected)
        for name in "beta1", "beta2":
            beta = getattr(self, name)
            require(0 <= beta < 1, f"optimizer.{name}", beta, "at least 0 and below 1")


@dataclass(kw_only=True)
class TrainerConfig:
    """How long to train, where, and how often to report."""

    steps: int = choice(150, by_value=False)  # optimizer steps; a resume may change this
    batch_size: int = choice(12)  # samples in a step, over all processes
    # Samples in a forward pass; a process's share when unset.
    micro_batch_size: int | None = switch(None)
    device: str = switch("auto")  # auto, cpu, cuda or cuda:N
    precision: str = switch("auto")  # auto, fp32, bf16 or fp16
    compile: bool | str = switch("auto")  # torch.compile the model; auto is false
    # Capture the whole step; auto is true wherever that is safe.
    cuda_graphs: bool | str = switch("auto")
    processes: int = switch(1)  # local processes
    strategy: str = switch("ddp")  # ddp or fsdp, for more than one process
    log_every: int = switch(10)  # steps
    eval_every: int = switch(250)  # steps; 0 validates at the end only
    eval_tokens: int = switch(2_000_000)  # the most held-out tokens that a validation covers
    checkpoint_every: int = switch(1000)  # steps; 0 saves at the end only
    keep_checkpoints: int = switch(3)  # the newest ones, besides the best
    sample_tokens: int = switch(200)  # of generated text at the end; 0 for none
    preflight: bool = switch(True)  # gate a third party's implementation before training with it
    # Steps between audits of a step's op calls; 0 is off, and auto audits a third party's.
    audit_every: int | str = switch("auto")
    # Let a named implementation draw dropout masks of its own, in place of the contract's.
    own_masks: bool = choice(False)
    profile: bool = switch(False)  # write a profiler trace of a few steps

    def __post_init__(self) -> None:
        counts = "steps", "batch_size", "micro_batch_size", "processes", "log_every"
        require_at_least(1, "trainer", self, *counts, "eval_tokens", "keep_checkpoints")
        for name in "steps", "batch_size":
            count = getattr(self, name)
            require(count < 2**32, f"trainer.{name}", count, "below 2**32, to fit a DropoutKey")
        require_at_least(0, "trainer", self, "eval_every", "checkpoint_every", "sample_tokens")
        every = self.audit_every
        known = every == "auto" or (type(every) is int and every >= 0)
        require(known, "trainer.audit_every", every, "auto, or a number of steps with 0 for off")
        known = re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device) is not None
        require(known, "trainer.device", self.device, "auto, cpu, cuda or cuda:N")
        known = self.precision in ("auto", *PRECISIONS)
        require(known, "trainer.precision", self.precision, "auto, fp32, bf16 or fp16")
        known = self.strategy in ("ddp", "fsdp")
        require(known, "trainer.strategy", self.strategy, "ddp or fsdp")
        for name in "compile", "cuda_graphs":
            value = {"on": True, "off": False}.get(getattr(self, name), getattr(self, name))
            require(value in (True, False, "auto"), f"trainer.{name}", value, "true, false or auto")
            setattr(self, name, value)


@dataclass(kw_only=True)
class Config:
    """Everything that a run needs to know."""

    seed: int = choice(0)  # of the weights, the data order and the masks
    model: ModelConfig = choice(factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    optimizer: OptimizerConfig = choice(factory=OptimizerConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    ops: dict[str, Any] = switch(factory=dict)  # op → implementation; auto when left out
    plugins: dict[str, Any] = field(default_factory=dict)  # plugin → its options
    resume: str | None = switch(None)  # a run's folder to go on in, or auto
    # A run's folder, or a Hugging Face Llama, to take weights from.
    init_from: str | None = choice(None, by_value=False)

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**64, "seed", self.seed, "from 0 to 2**64 - 1")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Config":
        """The inverse of `dataclasses.asdict`."""
        sections = {
            "model": ModelConfig(**values["model"]),
            "data": DataConfig(**values["data"]),
            "optimizer": OptimizerConfig(**values["optimizer"]),
            "trainer": TrainerConfig(**values["trainer"]),
        }
        return cls(**{**values, **sections})

    def settings(self) -> dict[str, Any]:
        """Every value, by the key that sets it on the command line."""
        return flatten(asdict(self))


def must_stay_equal(key: str, plugin_options: Mapping[str, object]) -> bool:
    """Whether a resume must keep the value of a dotted key, such as `optimizer.lr`.

    The innermost marked field on the key's path decides, and a key with no mark is a switch.
    `plugin_options` has an instance of each plugin's options, from which their marks are read.
    """
    section: object = Config()
    for plugin, options in plugin_options.items():
        if key.startswith(prefix := f"plugins.{plugin}."):
            section, key = options, key.removeprefix(prefix)
            break
    must = False
    for name in key.split("."):
        declared = {one.name: one for one in fields(section)} if is_dataclass(section) else {}
        if name not in declared:
            break
        must = declared[name].metadata.get("must_stay_equal", must)
        section = getattr(section, name)
    return must


def flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted keys."""
    flat = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat
