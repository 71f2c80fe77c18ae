"""Finds the settings that a user made, and that have no effect on the run."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from orthotrain.config import Config, ModelConfig, TrainerConfig, no_effect
from orthotrain.data import Corpus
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


class ModelSettings:
    """Starts with the settings under `model` that were set, and drops each as the model reads it.

    A setting counts as set if it differs from its default, or is in `named` and is turned on.
    """

    def __init__(self, config: ModelConfig, named: Collection[str]) -> None:
        def is_set(name: str) -> bool:
            value = getattr(config, name)
            if name.endswith("dropout") and not value:  # a model with no dropout obeys p=0
                return False
            return bool(value != getattr(ModelConfig, name) or (value and name in named))

        self.config = config
        self.unread = [
            x.name for x in fields(config) if x.name not in _UNWATCHED and is_set(x.name)
        ]
        self.unread += [f"options.{key}" for key in config.options]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Meanwhile, this one config object notes what is read from it."""
        config, drop, given = self.config, self._drop, self.config.options
        options, plain = _WatchedOptions(given, drop), type(config)

        class Watched(ModelConfig):
            __slots__ = ()

            def __getattribute__(self, name: str) -> Any:
                drop({"options": "__class__", "__dict__": ""}.get(name, name))
                stand_ins = {"options": options, "__class__": plain}
                return stand_ins[name] if name in stand_ins else super().__getattribute__(name)

        object.__setattr__(config, "__class__", Watched)
        try:
            yield
        finally:
            object.__setattr__(config, "__class__", plain)
        given.update({key: x for key, x in dict.items(options) if key not in given})  # `setdefault`

    def _drop(self, name: str) -> None:
        """Drop a setting and the keys under it. An empty name drops every setting."""
        self.unread = [x for x in self.unread if name and not f"{x}.".startswith(f"{name}.")]

    def say_unread(self, prefix: str = "") -> None:
        reader = " with ".join(self.config.own_classes.values()) or ModelConfig._target_
        for name in (name for name in self.unread if name.startswith(prefix)):
            no_effect(f"model.{name}", f"{reader} never reads it")


class _WatchedOptions(dict[str, Any]):
    """Reports each key that is looked up. Any other use, such as `**options`, reads all of them."""

    def __init__(self, options: Any, on_read: Callable[[str], None] = lambda name: None) -> None:
        """`dataclasses.asdict` builds one from its items alone."""
        super().__init__(options)
        self._on_read = on_read

    def __getitem__(self, key: str) -> Any:
        self._on_read(f"options.{key}")
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self._on_read(f"options.{key}")
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        self._on_read("options")
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)  # a copy is a plain dict

    def __getattribute__(self, name: str) -> Any:
        if name in ("keys", "values", "items", "copy", "pop", "setdefault"):
            self._on_read("options")
        return super().__getattribute__(name)
