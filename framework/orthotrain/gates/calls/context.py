"""The settings that choose implementations and their precision, and the ops that they bind."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import torch

from orthotrain.config import PRECISIONS, Config
from orthotrain.errors import UsageError
from orthotrain.gates.calls.rounding import computing_in, in_float64
from orthotrain.gates.config import GateConfig, needs_main_script
from orthotrain.gates.engine.checks import Cache, Context
from orthotrain.gates.engine.settings import Settings
from orthotrain.ops import BUILT_IN_OPS
from orthotrain.ops.contract import Case, Op, Property, Request
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.registry import Implementation, Ops, Registry, default_registry, named_choices
from orthotrain.registry.bound import Tap, Wrapper, checked
from orthotrain.system.devices import choose_device

PRECISION = "trainer.precision"


def is_interpreting() -> bool:
    """Whether Triton's kernels run in its interpreter, in this process."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def precision_setting(precision: str) -> Settings:
    return {} if precision == "fp32" else {PRECISION: precision}


def precision_of(settings: Settings) -> str:
    return str(settings.get(PRECISION, "fp32"))


def dtype_of(settings: Settings) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, PRECISIONS[precision_of(settings)])
    return dtype


def chosen_ops(settings: Settings) -> dict[str, str]:
    return {key[4:]: name for key, name in settings.items() if key.startswith("ops.")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DerivedCase(Case):
    """Another case with other values or, if it is `resized`, with other sizes or numbers."""

    # These make the call as it was. A correct formula may round at such a call's scale, as a tanh
    # built from a sigmoid does, so the bound allows for fp32's rounding at that scale.
    ordinary: tuple[Callable[[Inputs], Call], ...] = ()
    scale: float = 1.0  # what its values were multiplied by
    ties: bool = False
    resized: bool = False


class References(Ops):
    """Ops that call no plugin: each op's reference in float64, and otherwise its yardstick.

    `coarse` has the `computes_in` of some ops, whose yardsticks then round to that type.
    """

    def __init__(
        self,
        registry: Registry,
        device: torch.device,
        dtype: torch.dtype,
        wrap: Wrapper | None,
        coarse: Mapping[str, str] | None = None,
        scale: float = 1.0,  # another gives other errors of rounding to a coarse type
    ) -> None:
        self.implementations, self.device, self.dtype, self.tap = {}, device, dtype, Tap()
        for name, op in registry.ops.items():
            meaning = op.reference if dtype == torch.float64 else op.yardstick or op.reference
            one = self.implementations[name] = Implementation(name, op.baseline, meaning)
            unchecked = dataclasses.replace(op, check=lambda *args, **kwargs: None)
            function = checked(unchecked, one, {"ops": self} if one.declares("ops") else {})
            if dtype == torch.float64 and name not in BUILT_IN_OPS:
                function = in_float64(function)
            elif dtype != torch.float64 and coarse and name in coarse:
                function = computing_in(coarse[name], function, scale, in_place=bool(op.writes))
            setattr(self, name, self.tap.wrap(name, wrap(name, function) if wrap else function))


class OpContext(Context):
    def __init__(
        self,
        config: Config,
        gate: GateConfig,
        registry: Registry | None = None,
        folder: Path | None = None,
    ) -> None:
        device = choose_device("cpu" if gate.interpreter else config.trainer.device)
        super().__init__(gate, device, folder)
        self.config, self.registry = config, registry or default_registry()
        self.named = named_choices(config.op_choices, self.registry)
        self.interpreted = device.type == "cpu" and is_interpreting()
        self.level = "brief" if self.interpreted and gate.level == "default" else gate.level
        self.latest = Cache(size=1)  # for the reference's results on a case, which are large
        # By op, the numbers that a run gives to its later arguments. Preflight fills this in.
        self.options: dict[str, dict[str, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it without the registry, since another process loads the plugins for itself."""
        return type(self), (self.config, self.gate, None, self.folder)

    @property
    def portable(self) -> bool:
        """Whether another process can import the same plugins and model."""
        installed = entry_points(group="orthotrain").names
        in_memory = any(plugin.name not in installed for plugin in self.registry.plugins)
        return not (in_memory or needs_main_script(self.config))

    @property
    def precisions(self) -> list[str]:
        """The precision that the user named, or else all that work on this device."""
        if (named := self.config.trainer.activations) != "auto":
            return [named]
        on_gpu = self.device.type == "cuda"
        lacks_bf16 = torch.cuda.get_device_capability(self.device) < (8, 0) if on_gpu else False
        # The interpreter's bf16 matrix product is wrong.
        return [x for x in PRECISIONS if x != "bf16" or not (lacks_bf16 or self.interpreted)]

    @property
    def coarse(self) -> dict[str, str]:
        """The `computes_in` of each named implementation that has one."""
        kinds = {op: self.find(op, name).computes_in for op, name in self.named.items()}
        return {op: kind for op, kind in kinds.items() if kind}

    def cases(self, op: Op) -> list[Case | Property]:
        """The op's own cases for this device, those that plugins add, and its properties."""

        def collect() -> list[Case | Property]:
            own = list(op.cases())
            added = [
                case
                for plugin in self.registry.plugins
                for case in plugin.collect("orthotrain_cases", Case, op=op, cases=own, context=self)
            ]
            return [*own, *added, *op.properties()]

        return self.cache.get(("cases", op.name), collect)

    def candidates(self, op: str) -> list[str]:
        """The implementations of an op that the run is asked about."""
        if op in self.named:
            return [self.named[op]]
        return self.registry.names(op) if self.gate.vary else []

    def obstacle(self, op: str, name: str) -> str | None:
        """Why an implementation can't run on this device at all, or None if it can."""
        try:
            one = self.find(op, name)
        except UsageError as clash:
            return str(clash)
        request = Request(self.device, torch.float32)
        return None if one.runs_on(self.device) else one.reasons(request)[0]

    def find(self, op: str, name: str) -> Implementation:
        return self.registry.find(op, name, self.device)

    def ops(self, settings: Settings, wrap: Wrapper | None = None) -> Ops:
        """Bind exactly this combination, with the baseline of each op that it doesn't mention."""
        return Ops(
            self.registry,
            self.registry.with_baselines(chosen_ops(settings), self.device),
            device=self.device,
            dtype=dtype_of(settings),
            plugins=self.config.plugins,
            wrap=wrap,
            own_masks=True,
        )

    def references(self, dtype: torch.dtype) -> Ops:
        """The ops' references. In float64 they give the truth, and otherwise the yardstick."""
        return self.cache.get(dtype, lambda: References(self.registry, self.device, dtype, None))
