"""Finds the settings that a user made, and that have no effect on the run."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from torch import nn

from orthotrain.config import Config, ModelConfig, TrainerConfig, no_effect
from orthotrain.data import Corpus
from orthotrain.model import keeps_contract
from orthotrain.optim import idle_update_ops
from orthotrain.registry import Ops, Registry, draws_own_masks, named_choices
from orthotrain.system.world import World, launched_rank

# The trainer reads the first three for any model, and the options are watched key by key.
# The ratio is read as `mlp_width`.
_UNWATCHED = "_target_", "sequence_length", "vocab_size", "options", "mlp_ratio"


def say_what_is_unused(
    config: Config, corpus: Corpus, ops: Ops, world: World, registry: Registry
) -> None:
    data, model, trainer = config.data, config.model, config.trainer
    is_text = [part.is_text for part in corpus.parts]
    has_path, under_torchrun = bool(data.path or data.val_path), launched_rank() is not None
    has_idle_window = any(model.windows) and not any(map(model.window_of, range(model.layers)))
    # Each setting, whether it is unused, and why.
    rules = {
        "model.window": (
            has_idle_window and not config.init_from,  # one that came with weights isn't the user's
            f"it is no shorter than model.sequence_length={model.sequence_length}",
        ),
        "model.init_std": (
            model.init_std != ModelConfig.init_std and bool(config.init_from),
            "the weights come from init_from",
        ),
        **{
            f"adapter.{name}": (value and not config.adapter.rank, "adapter.rank is unset")
            for name, value in vars(config.adapter).items()
        },
        "trainer.strategy": (
            trainer.strategy != "ddp" and not world.joined,
            "there is one process. Set trainer.processes too",
        ),
        "trainer.processes": (
            under_torchrun and trainer.processes not in (1, world.size),
            f"torchrun has started {world.size}",
        ),
        "trainer.peer_timeout": (
            trainer.peer_timeout != TrainerConfig.peer_timeout and not under_torchrun,
            "the run is on one machine",
        ),
        "trainer.collective_timeout": (
            trainer.collective_timeout != TrainerConfig.collective_timeout and not world.joined,
            "there is one process",
        ),
        "trainer.own_masks": (
            trainer.own_masks and not draws_own_masks(model, ops),
            "no implementation that is named under ops draws masks of its own in this run",
        ),
        "data.encoding": (
            data.encoding != "utf-8" and not (any(is_text) and has_path),
            "no text file is read",
        ),
        "data.bin_dtype": (data.bin_dtype is not None and all(is_text), "no .bin file is read"),
        "data.field": (data.field not in (None, "text") and not has_path, "data.path is unset"),
    }
    idle = idle_update_ops(config.optimizer, registry)
    for op, name in named_choices(config.ops, registry).items():
        is_idle = op in idle and name == registry.op(op).baseline  # any other is refused
        rules[f"ops.{op}"] = is_idle, f"optimizer.name={config.optimizer.name} never calls it"
    settings = config.settings()
    for key, (is_unused, why) in rules.items():
        if is_unused:
            no_effect(f"{key}={settings[key]}", why)


class UnreadSettings:
    """The settings under `model` that were set, less each that the model is seen to read.

    A setting counts as set if it differs from its default, or is in `named` and is turned on.
    """

    def __init__(self, config: ModelConfig, named: Collection[str]) -> None:
        def is_set(name: str) -> bool:
            value = getattr(config, name)
            if name.endswith("dropout") and not value:  # a model with no dropout obeys p=0
                return False
            return bool(value != getattr(ModelConfig, name) or (value and name in named))

        self.config = config
        self.fields = [
            x.name for x in fields(config) if x.name not in _UNWATCHED and is_set(x.name)
        ]
        self.options = _Options(config.options)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Meanwhile the unread settings of this one config are properties, which note a read."""
        config, values, plain = self.config, vars(self.config), type(self.config)

        def noting(name: str) -> property:
            def read(_: object) -> Any:
                self.fields = [x for x in self.fields if x != name]
                return self.options if name == "options" else values[name]

            return property(read, lambda _, value: values.update({name: value}))

        def read_all(_: object) -> dict[str, Any]:
            self.fields, self.options.unread = [], []
            return values

        members: dict[str, Any] = {name: noting(name) for name in (*self.fields, "options")}
        members["__dict__"] = property(read_all)
        # A copy is a plain config, and making one reads every setting.
        members["__new__"] = lambda _, **given: plain(**given)
        members["__reduce_ex__"] = lambda this, _: (plain, (), dict(read_all(this)))
        object.__setattr__(config, "__class__", type(plain.__name__, (plain,), members))
        try:
            yield
        finally:
            object.__setattr__(config, "__class__", plain)
        for key, value in dict.items(self.options):  # the model may have set defaults
            if key not in config.options:
                config.options[key] = value

    def say_unread(self, model: nn.Module, *, is_given: bool) -> None:
        # A model that keeps the contract reads its settings, and one that was given already has.
        is_trusted = keeps_contract(model) or (is_given and hasattr(model, "config"))
        reader = " with ".join(self.config.own_classes.values()) or ModelConfig._target_
        options = [f"options.{key}" for key in self.options.unread]
        for name in options if is_trusted else self.fields + options:
            no_effect(f"model.{name}", f"{reader} never reads it")


def _reading(method: str, *, whole: bool = False) -> Callable[..., Any]:
    def call(self: "_Options", *args: Any) -> Any:
        self.unread = [] if whole else [key for key in self.unread if key != args[0]]
        return getattr(dict, method)(self, *args)

    return call


class _Options(dict[str, Any]):
    """Notes each key that is looked up. A use of the whole, such as `**options`, reads them all."""

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self.unread = list(dict.keys(self))

    __getitem__, __contains__ = _reading("__getitem__"), _reading("__contains__")
    get, pop, setdefault = _reading("get"), _reading("pop"), _reading("setdefault")
    __iter__, copy = _reading("__iter__", whole=True), _reading("copy", whole=True)
    items, values = _reading("items", whole=True), _reading("values", whole=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)  # a copy is a plain dict
