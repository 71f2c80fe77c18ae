"""The switches of a user's model: the built-in ones, and which of them all a gate varies.

Each built-in one is written the way that a plain training script would write it.
"""

import difflib
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

from orthotrain import Declined, GateConfig, Registry, UsageError
from orthotrain.gates import TOO_SLOW, Settings, describe, shard
from orthotrain_modules.batches import Samples
from orthotrain_modules.checkpoints import turn_on
from orthotrain_modules.subjects import Loss, Step, Subject, Switch

CHECKPOINT, AUTOCAST, SDPA = "checkpoint", "autocast", "sdpa"
MICRO_BATCHES, COMPILE, DDP, FSDP = "micro_batches", "compile", "ddp", "fsdp"
IN_RANKS = {DDP, FSDP}  # they run in two processes, and never together
BATCH_AS_GIVEN = {"batch": "as given"}  # the culprit when the batch differs from its samples
COMPILED = "CompiledFunctionBackward"  # a compiled graph's node in autograd's graph

_BACKENDS = {"math": SDPBackend.MATH, "flash": SDPBackend.FLASH_ATTENTION}
_GPU_BACKENDS = {"efficient": SDPBackend.EFFICIENT_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


class Selection:
    """The switches to vary. Where names clash, the user's wins, then a plugin's, then ours."""

    def __init__(self, subject: Subject, gate: GateConfig, registry: Registry) -> None:
        built_in = built_in_switches(next(subject.model.parameters()).device)
        listed = _listed(subject.switches)
        own = [x for x in listed or () if isinstance(x, Switch)]
        axes = _axes(built_in)
        for plugin in registry.plugins:
            arguments = {"model": subject.model, "batch": subject.batch}
            axes |= _axes(plugin.collect("orthotrain_switches", Switch, **arguments))
        axes |= _axes(own)
        self.user_switches = list(_axes(own))  # the names of the switches that the user wrote
        self.built_in = {x.name for x in built_in if any(x is y for y in axes[x.name])}
        self.omitted: list[tuple[str, str]] = []  # the name of an axis, and why it isn't varied

        names = gate.switches
        if names is None and listed is not None:
            names = [x.name if isinstance(x, Switch) else x for x in listed]
        self.only_one = gate.only is not None
        self.only_batch = gate.only == describe(BATCH_AS_GIVEN)
        self.only = {} if gate.only is None or self.only_batch else _combination(gate.only, axes)
        if self.only_one:
            names = list(self.only)
        elif names is not None and not names:
            raise UsageError(f"No switch was named. Choose from {', '.join(axes)}.")
        for name in (x for x in names or subject.default_switches or () if x not in axes):
            closest = "".join(
                f" Did you mean {x}?" for x in difflib.get_close_matches(name, axes, 1)
            )
            unknown = f"{name} is not a switch.{closest} The switches are {', '.join(axes)}."
            raise UsageError("\n".join([unknown, *registry.problems]))
        self.named = list(dict.fromkeys(names or ()))

        unwanted = self.built_in - set(subject.default_switches or axes)
        defaults = [name for name in axes if name not in unwanted]
        varied = self.named if names is not None else defaults
        self.switches: list[Switch] = []
        for name in varied:
            if axes[name][0].slow and name not in self.named and gate.level != "full":
                self.omitted.append((name, TOO_SLOW))
            else:
                self.switches += axes[name]
        why = "it wasn't named" if names is not None else "it is varied here only when it is named"
        self.not_varied = {name: why for name in axes if name not in varied}

    def leave_out(self, reasons: Mapping[str, str], *, even_if_named: bool = False) -> None:
        """Drop the axes that don't apply to the model, which is an error if one was named."""
        for name, reason in reasons.items():
            if name in self.named and (self.only_one or not even_if_named):
                raise Declined(f"The switch {name} can't be applied: {reason}.")
            self.switches[:] = [switch for switch in self.switches if switch.name != name]
            self.omitted.append((name, reason))


def _listed(switches: object) -> list[Switch | str] | None:
    if switches is None:
        return None
    listed = [switches] if isinstance(switches, Switch | str) else switches
    if not (isinstance(listed, list | tuple) and all(isinstance(x, Switch | str) for x in listed)):
        raise UsageError(
            f"switches must be a list of names and orthotrain.Switch, not {switches!r}."
        )
    return list(listed)


def _axes(switches: list[Switch]) -> dict[str, list[Switch]]:
    axes: dict[str, list[Switch]] = {}
    for switch in switches:
        if any(switch.value == other.value for other in axes.get(switch.name, ())):
            raise UsageError(f"Two switches are both {switch}. Give each a value of its own.")
        axes.setdefault(switch.name, []).append(switch)
    return axes


def _combination(text: str, axes: dict[str, list[Switch]]) -> Settings:
    """The settings that a text such as "checkpoint=on fused=true" stands for."""
    switches = [switch for axis in axes.values() for switch in axis]
    settings: Settings = {}
    rest = f" {text} "
    for switch in sorted(switches, key=lambda x: -len(str(x))):  # a value may hold a space
        if f" {switch} " in rest and switch.name not in settings:
            settings, rest = settings | switch.setting, rest.replace(f" {switch} ", " ")
    if rest.strip() and text != "none":
        known = ", ".join(map(str, switches))
        raise UsageError(f"gate.only can't use {rest.strip()}. Name one value each of: {known}.")
    if settings.keys() >= IN_RANKS:
        raise UsageError("gate.only can't use both ddp and fsdp. Name one of them.")
    return settings


def built_in_switches(device: torch.device) -> list[Switch]:
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16}
    backends = _BACKENDS | (_GPU_BACKENDS if device.type == "cuda" else {})
    return [
        Switch(CHECKPOINT, "on", model=partial(turn_on, reentrant=False)),
        Switch(CHECKPOINT, "reentrant", model=partial(turn_on, reentrant=True)),
        *(
            Switch(AUTOCAST, name, context=partial(torch.autocast, device.type, dtype))
            for name, dtype in dtypes.items()
        ),
        *(Switch(SDPA, name, context=partial(sdpa_kernel, one)) for name, one in backends.items()),
        Switch(MICRO_BATCHES, step=in_micro_batches, splits=True),
        Switch(COMPILE, model=torch.compile, context=_requiring_a_graph, slow=True),
        Switch(DDP, step=under_ddp, slow=True, splits=True),
        Switch(FSDP, model=shard, step=across_ranks, slow=True, splits=True),
    ]


def in_micro_batches(
    step: Step, model: nn.Module, samples: Samples, loss: Loss, *, parts: int = 2
) -> tuple[Tensor, float]:
    totals, counts = zip(*(step(model, part, loss) for part in samples.split(parts)), strict=True)
    return torch.stack(totals).sum(), sum(counts)


def under_ddp(
    step: Step, model: nn.Module, samples: Samples, loss: Loss, *, find_unused: bool = True
) -> tuple[Tensor, float]:
    # DDP prints a warning if it looks for unused weights and finds none, so give it one.
    spare = nn.Parameter(next(model.parameters()).new_zeros(1), requires_grad=find_unused)
    model.register_parameter("never_used", spare)
    return across_ranks(step, _Replica(model, find_unused_parameters=find_unused), samples, loss)


def across_ranks(
    step: Step, model: nn.Module, samples: Samples, loss: Loss
) -> tuple[Tensor, float]:
    """The step of one of two ranks. It returns their mean, as the ranks do for the gradients."""
    if len(samples) < 2:
        raise Declined("the batch has only one sample")
    total, count = step(model, samples.split(2)[dist.get_rank()], loss)
    sums = torch.tensor([float(total), count], dtype=torch.float64)
    dist.all_reduce(sums)
    return (sums[0] / 2).to(total), float(sums[1]) / 2


class _Replica(DistributedDataParallel):
    """Lets a loss read the model's attributes, as it does without DDP."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)


@contextmanager
def _requiring_a_graph() -> Iterator[None]:
    yield
    if not compiled_graphs():
        raise Declined("torch.compile found nothing to compile in what the loss calls")


def compiled_graphs() -> int:
    """How many graphs were captured since `forget_compiled`. It spares Dynamo's slow import."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return int(utilities.counters["stats"]["unique_graphs"]) if utilities else 0


def forget_compiled() -> None:
    """Clear the cache, so that no combination reuses a graph compiled under other switches."""
    if compiled_graphs():
        torch.compiler.reset()
        sys.modules["torch._dynamo.utils"].counters["stats"]["unique_graphs"] = 0
