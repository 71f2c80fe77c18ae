"""All the settings of a run together, and their dotted keys."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from orthotrain.config.data import DataConfig
from orthotrain.config.fields import (
    Section,
    choice,
    import_path,
    require,
    require_declared_types,
    switch,
)
from orthotrain.config.model import ModelConfig
from orthotrain.config.optimizer import OptimizerConfig
from orthotrain.config.trainer import FP8_OPS, TrainerConfig

# The settings under which any key may be added.
OPEN_MAPPINGS = "model.options.", "model.rope_scaling.", "objective.options.", "optimizer.options."
MAX_RANK = 4096


@dataclass(kw_only=True)
class ObjectiveConfig(Section):
    """What the run minimises."""

    name: str = choice("next_token")  # or a plugin's, or the import path of an Objective
    options: dict[str, Any] = choice(factory=dict)  # the keywords that it is built with

    def __post_init__(self) -> None:
        vars(self)["name"] = import_path("objective.name", self.name)
        require_declared_types("objective.", self)
        require(isinstance(self.options, Mapping), "objective.options", self.options, "a mapping")


@dataclass(kw_only=True)
class AdapterConfig(Section):
    """A few weights to train beside a frozen base. A plugin adds them to the model."""

    rank: int | None = choice(None)  # None for no adapter
    alpha: float | None = choice(None)  # its term is scaled by alpha / rank; the rank when None
    targets: Any = choice(None)  # a name or a list, such as [q_proj,v_proj]; all when None

    def __post_init__(self) -> None:
        require_declared_types("adapter.", self)
        fits = self.rank is None or 1 <= self.rank <= MAX_RANK
        require(fits, "adapter.rank", self.rank, f"from 1 to {MAX_RANK:,}, or null for no adapter")
        require(self.alpha is None or self.alpha > 0, "adapter.alpha", self.alpha, "above 0")
        given = self.targets
        if given is not None:
            names = list(given) if isinstance(given, list | tuple | set) else [given]
            fits = bool(names) and all(isinstance(name, str) and name for name in names)
            require(fits, "adapter.targets", given, "a name or a list of names, or null for all")
            vars(self)["targets"] = None if names == ["all-linear"] else sorted(set(names))

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 1.0


@dataclass(kw_only=True)
class Config(Section):
    """Everything that a run needs to know."""

    seed: int = choice(0)  # of the weights, the data order and the masks
    model: ModelConfig = choice(factory=ModelConfig)
    adapter: AdapterConfig = choice(factory=AdapterConfig)
    data: DataConfig = field(default_factory=DataConfig)
    objective: ObjectiveConfig = choice(factory=ObjectiveConfig)
    optimizer: OptimizerConfig = choice(factory=OptimizerConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    ops: dict[str, Any] = switch(factory=dict)  # op → implementation; auto when left out
    plugins: dict[str, Any] = field(default_factory=dict)  # plugin → its options
    resume: str | None = switch(None)  # a run's folder to go on in, or auto
    # A run, a checkpoint or a Hugging Face model to take weights from.
    init_from: str | None = choice(None, by_value=False)
    # A run or a checkpoint to go on from in a new folder, with its settings as the defaults.
    branch_from: str | None = choice(None, by_value=False)
    # Import whatever the stored config of those three names. It is never saved.
    trust_code: bool = switch(False)

    def __post_init__(self) -> None:
        fits = isinstance(self.seed, Integral) and 0 <= self.seed < 2**64
        require(fits, "seed", self.seed, "a whole number from 0 to 2**64 - 1")
        require_declared_types("", self)
        for one in fields(self):
            if isinstance(one.type, type) and issubclass(one.type, Section):
                section, kind = getattr(self, one.name), f"an orthotrain.{one.type.__name__}"
                require(isinstance(section, one.type), one.name, section, kind)
        for name in "ops", "plugins":
            value = getattr(self, name)
            require(isinstance(value, Mapping), name, value, "a mapping")

    def check(self) -> None:
        """Refuse a bad value that a script has assigned since the config was made."""
        for section in self, *vars(self).values():
            if isinstance(section, Section):
                section.__post_init__()  # type: ignore[attr-defined]

    @property
    def op_choices(self) -> dict[str, Any]:
        """`ops`, with what `trainer.precision=fp8` chooses for the projections left at auto."""
        in_fp8 = FP8_OPS if self.trainer.precision == "fp8" else ()
        return {**self.ops, **{op: "fp8" for op in in_fp8 if self.ops.get(op, "auto") == "auto"}}

    @property
    def resumed_folder(self) -> Path | None:
        """The folder that `resume` names."""
        return None if self.resume in (None, "auto") else Path(self.resume).expanduser().absolute()

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Config":
        """The inverse of `dataclasses.asdict`. No setting counts as one that the user named."""
        sections = {
            "model": ModelConfig(**values["model"]),
            "adapter": AdapterConfig(**values.get("adapter", {})),
            "data": DataConfig(**values["data"]),
            "objective": ObjectiveConfig(**values.get("objective", {})),
            "optimizer": OptimizerConfig(**values["optimizer"]),
            "trainer": TrainerConfig(**values["trainer"]),
        }
        for section in sections.values():
            section.named = set()
        return cls(**{**values, **sections})

    @property
    def data_seed(self) -> int:
        """The seed of the samples' order."""
        return (self.seed + self.data.shuffle * 0xA0761D6478BD642F) % 2**64

    def settings(self) -> dict[str, Any]:
        """Every value, by the key that sets it on the command line."""
        return flatten(asdict(self))

    def is_choice(self, key: str) -> bool:
        """Whether a dotted key is part of the maths, and not a switch."""
        return _is_marked("is_choice", key, self.plugins)

    def named_settings(self) -> set[str]:
        """The keys that the user gave, even at their default value, such as `optimizer.lr`."""
        return {f"{key}.{name}" for key, one in self._sections().items() for name in one.named}

    def mark_as_named(self, keys: Iterable[str]) -> None:
        """For a config that was read from files or a command line, which give every field."""
        for section, name, *_ in (key.split(".") for key in keys if "." in key):
            if one := self._sections().get(section):
                one.named = one.named | {name}

    def _sections(self) -> dict[str, Section]:
        return {key: one for key, one in vars(self).items() if isinstance(one, Section)}


def must_stay_equal(key: str, plugin_options: Mapping[str, object]) -> bool:
    """Whether a resume must keep the value of a dotted key, such as `optimizer.lr`."""
    return _is_marked("must_stay_equal", key, plugin_options)


def _is_marked(mark: str, key: str, plugin_options: Mapping[str, object]) -> bool:
    """The innermost marked field on the key's path decides, and a key with no mark is a switch.
    `plugin_options` has an instance of each plugin's options, from which their marks are read.
    """
    section: object = Config()
    for plugin, options in plugin_options.items():
        if key.startswith(prefix := f"plugins.{plugin}."):
            section, key = options, key.removeprefix(prefix)
            break
    is_marked = False
    for name in key.split("."):
        declared = {one.name: one for one in fields(section)} if is_dataclass(section) else {}
        if name not in declared:
            break
        is_marked = declared[name].metadata.get(mark, is_marked)
        section = getattr(section, name)
    return is_marked


def flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted keys."""
    flat = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat
