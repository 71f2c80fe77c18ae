"""What the checks of one run share: the registry, the device, and the models to try things on."""

import dataclasses
import functools
import os
from collections.abc import Callable, Hashable, Iterator
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

import torch

from orthotrain.config import Config, ModelConfig
from orthotrain.devices import choose_device
from orthotrain.errors import Declined
from orthotrain.gates.settings import (
    ATTENTION_DROPOUT,
    DROPOUT,
    GateConfig,
    Settings,
    chosen_ops,
    dtype_of,
)
from orthotrain.ops.contract import Request
from orthotrain.registry import Implementation, Ops, Registry, model_request, named_choices
from orthotrain.registry.bound import Wrapper, checked

Value = TypeVar("Value")

SEQUENCE_LENGTH = 141  # ends inside the second tile of 128
INTERPRETED_LENGTH = 37  # the interpreter takes milliseconds for each row


class References(Ops):
    """Every op as its own reference, or as its yardstick, with no plugin in the way."""

    def __init__(
        self, registry: Registry, device: torch.device, dtype: torch.dtype, wrap: Wrapper | None
    ) -> None:
        self.implementations, self.device, self.dtype = {}, device, dtype
        for name, op in registry.ops.items():
            meaning = op.reference if dtype == torch.float64 else op.yardstick or op.reference
            one = self.implementations[name] = Implementation(name, op.baseline, meaning)
            unchecked = dataclasses.replace(op, check=lambda *args, **kwargs: None)
            function = checked(unchecked, one, {"ops": self} if one.declares("ops") else {})
            setattr(self, name, wrap(name, function) if wrap else function)


class Session:
    def __init__(
        self, config: Config, gate: GateConfig, registry: Registry, folder: Path | None = None
    ) -> None:
        self.config, self.gate, self.registry, self.folder = config, gate, registry, folder
        self.device = choose_device("cpu" if gate.interpreter else config.trainer.device)
        self.named = named_choices(config.ops, registry)
        self.interpreted = self.device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
        self.level = "brief" if self.interpreted and gate.level == "default" else gate.level
        self.own_model = config.model._target_ != ModelConfig._target_
        self._remembered: dict[Hashable, Any] = {}
        self._latest: dict[Hashable, Any] = {}
        self._reasons = functools.cache(self._ask)
        self._shapes = {narrow: list(self._candidates(narrow)) for narrow in (False, True)}

    @property
    def portable(self) -> bool:
        """Whether another process can import the same plugins and model."""
        installed = entry_points(group="orthotrain").names
        in_memory = any(plugin.name not in installed for plugin in self.registry.plugins)
        return not in_memory and not self.config.model._target_.startswith("__main__")

    def remember(self, key: Hashable, make: Callable[[], Value], *, brief: bool = False) -> Value:
        """`make()`, once for each key. A `brief` value is large, and lasts only until the next."""
        memory = self._latest if brief else self._remembered
        if key not in memory:
            if brief:
                memory.clear()
            memory[key] = make()
        value: Value = memory[key]
        return value

    def find(self, op: str, name: str) -> Implementation:
        return self.registry.find(op, name, self.device)

    def ops(self, settings: Settings, wrap: Wrapper | None = None) -> Ops:
        """Exactly this combination, with the baseline of each op that it doesn't mention."""
        names = {op.name: op.baseline for op in self.registry.ops.values()} | chosen_ops(settings)
        return Ops(
            self.registry,
            {op: self.find(op, name) for op, name in names.items()},
            device=self.device,
            dtype=dtype_of(settings),
            plugins=self.config.plugins,
            wrap=wrap,
        )

    def references(self, dtype: torch.dtype) -> Ops:
        """In float64 the truth, and in a working dtype the yardstick."""
        return self.remember(dtype, lambda: References(self.registry, self.device, dtype, None))

    def model(self, settings: Settings, *, narrow: bool = False) -> ModelConfig:
        """The first of a few small models that the combination can serve, or else `Declined`."""
        refusals = []
        for shape in self.shapes(settings, narrow=narrow):
            refusal = self._refusal(settings, shape)
            if not refusal:
                return shape
            refusals.append(refusal)
        raise Declined(refusals[0])

    def shapes(self, settings: Settings, *, narrow: bool = False) -> Iterator[ModelConfig]:
        p, attention_p = settings.get(DROPOUT, 0.0), settings.get(ATTENTION_DROPOUT)
        for shape in self._shapes[narrow]:
            yield dataclasses.replace(shape, dropout=p, attention_dropout=attention_p)

    def _refusal(self, settings: Settings, shape: ModelConfig) -> str | None:
        for op, name in chosen_ops(settings).items():
            request = model_request(op, shape, self.device, dtype_of(settings))
            if reasons := self._reasons(op, name, request):
                return f"ops.{op}={name} declines: {'; '.join(reasons)}"
        return None

    def _ask(self, op: str, name: str, request: Request) -> list[str]:
        return self.find(op, name).reasons(request)

    def _candidates(self, narrow: bool) -> Iterator[ModelConfig]:
        """The user's model made small. `narrow` starts from the size that the invariants assume."""
        yours = self.config.model
        short = dataclasses.replace(
            yours,
            layers=(1 if self.interpreted else 2) * (2 if narrow else 1),
            sequence_length=INTERPRETED_LENGTH if self.interpreted else SEQUENCE_LENGTH,
            vocab_size=16 if narrow else 61,
        )

        def two_heads(size: int, mlp_width: int = 40) -> ModelConfig:
            kv_heads = 1 if yours.key_value_heads < yours.heads else None
            return dataclasses.replace(
                short,
                heads=2,
                kv_heads=kv_heads,
                head_dim=None,
                width=2 * size,
                mlp_width=mlp_width,
            )

        if narrow:
            yield two_heads(16)
        elif self.level == "brief" and not self.interpreted and yours.width <= 1024:
            yield short  # with so few combinations, the real width is affordable
        yield from (two_heads(yours.head_size), two_heads(64, 256), two_heads(128, 512), short)
