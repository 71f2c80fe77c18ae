"""An implementation: a function that honours an op, and can say why it can't serve a request."""

import inspect
import pkgutil
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import torch

from orthotrain.errors import Declined
from orthotrain.ops.contract import Request

BUILT_IN_PACKAGE = "orthotrain"
OWN_MASKS = "its kernels draw their own masks"


class PluginError(str):
    """Marks a reason for declining as the plugin's fault: it raised an error when it was asked."""


@dataclass(frozen=True)
class Implementation:
    """One way to compute an op. Only `op`, `name` and `function` are needed."""

    op: str
    name: str
    # Has the op's signature. "module:function" puts off a slow import until first use. A parameter
    # called `ops` is passed the model's other ops, and one called `options` the plugin's options.
    function: Callable[..., Any] | str
    _: KW_ONLY
    devices: Collection[str] | None = None  # device types, such as ("cuda",); any when None
    dtypes: Collection[torch.dtype] | None = None  # of the activations; any when None
    declines: Callable[[Request], str | None] | None = None  # why it can't serve a request, or None
    repeatable: bool = True  # the same inputs give the same bits; False if it sums with atomics
    # "tf32", "bf16" or "fp8", if it uses a coarser type inside than its arguments'. The gates then
    # derive its bounds for that type.
    computes_in: str | None = None
    capturable: bool = True  # a CUDA graph can hold it: it never waits for the device
    # It draws dropout masks its own way, from PyTorch's generator or from the key. It then serves
    # p > 0 only where it is named and the caller accepts that, as trainer.own_masks=true does.
    own_masks: bool = False
    # Makes a context in which calls only compile their kernels, and may leave their outputs unset.
    # A run rehearses a step in it, so that many kernels can compile at once.
    precompiling: Callable[[], AbstractContextManager[object]] | None = None
    # It takes a `LowRankSum` for a weight. If not, it is given that sum as one matrix, and refused
    # in 16 bits, where a small term would be rounded away.
    low_rank: bool = False
    priority: int = 0  # `auto` takes the highest among the built-ins that can serve
    description: str = ""
    plugin: str = ""  # the entry point's name, filled in by the registry
    package: str = ""  # the distribution's name, filled in by the registry

    @property
    def built_in(self) -> bool:
        return self.package == BUILT_IN_PACKAGE

    def load(self) -> Callable[..., Any]:
        if isinstance(self.function, str):
            function: Callable[..., Any] = pkgutil.resolve_name(self.function)
            return function
        return self.function

    def declares(self, argument: str) -> bool:
        """Whether the function names this parameter. `**kwargs` doesn't count: it may ignore it."""
        return argument in self._keywords

    @cached_property
    def _keywords(self) -> set[str]:
        try:
            parameters = inspect.signature(self.load()).parameters.values()
        except ValueError:  # a function written in C has no signature to read
            return set()
        return {x.name for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}

    def runs_on(self, device: torch.device) -> bool:
        return self.devices is None or device.type in self.devices

    def reasons(self, request: Request) -> list[str]:
        """Why it can't serve the request. Empty if it can."""
        if not self.runs_on(request.device):
            return [f"it runs on {' or '.join(self.devices or ())}, not {request.device.type}"]
        reasons = []
        if self.dtypes is not None and request.dtype not in self.dtypes:
            reasons.append(f"it doesn't take {request.dtype}".replace("torch.", ""))
        if self.own_masks and request.p > 0 and not request.own_masks:
            reasons.append(OWN_MASKS)
        try:
            if self.declines and (reason := self.declines(request)):
                if not isinstance(reason, str):
                    raise TypeError(f"declines must return a str or None, not {reason!r}")
                reasons.append(reason)
            if not reasons:
                self.load()
                missing = sorted(name for name in request.arguments if not self.declares(name))
                reasons += [f"it doesn't take the argument {name}" for name in missing]
        except Exception as error:  # a plugin's fault must not take the other plugins with it
            reasons.append(PluginError(f"its plugin raised {type(error).__name__}: {error}"))
        return reasons

    def declined(self, verb: str, reasons: list[str], advice: str = "") -> Declined:
        """The error that says "ops.<op>=<name> <verb>: <reasons>", and has each part as a field."""
        setting, reason = f"ops.{self.op}={self.name}", "; ".join(reasons)
        return Declined(
            f"{setting} {verb}: {reason}.\n{advice}".rstrip(),
            setting=setting,
            reason=reason,
            broken=any(isinstance(one, PluginError) for one in reasons),
        )
