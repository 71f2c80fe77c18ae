"""The switches of a user's model: the built-in ones, and which of them all a gate varies.

Each built-in one is written the way that a plain training script would write it.
"""

import difflib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from orthotrain.errors import Declined, UsageError
from orthotrain.gates.config import TOO_SLOW, GateConfig
from orthotrain.gates.engine.settings import Settings
from orthotrain.gates.passes.batches import halves, sample_count
from orthotrain.gates.passes.subjects import Loss, Step, Subject, Switch
from orthotrain.registry import Registry

CHECKPOINT, AUTOCAST, SDPA = "checkpoint", "autocast", "sdpa"
MICRO_BATCHES, COMPILE, DDP = "micro_batches", "compile", "ddp"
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
        self.only = _combination(gate.only, axes) if gate.only is not None else {}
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
        self.switches: list[Switch] = []
        for name in self.named if names is not None else defaults:
            if axes[name][0].slow and name not in self.named and gate.level != "full":
                self.omitted.append((name, TOO_SLOW))
            else:
                self.switches += axes[name]

    def leave_out(self, reasons: Mapping[str, str]) -> None:
        """Drop the axes that don't apply to the model, which is an error if one was named."""
        for name, reason in reasons.items():
            if name in self.named:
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
    return settings


def built_in_switches(device: torch.device) -> list[Switch]:
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16}
    backends = _BACKENDS | (_GPU_BACKENDS if device.type == "cuda" else {})
    return [
        _Checkpoints(reentrant=False).switch("on"),
        _Checkpoints(reentrant=True).switch("reentrant"),
        *(
            Switch(AUTOCAST, name, context=partial(torch.autocast, device.type, dtype))
            for name, dtype in dtypes.items()
        ),
        *(Switch(SDPA, name, context=partial(sdpa_kernel, one)) for name, one in backends.items()),
        Switch(MICRO_BATCHES, step=in_micro_batches),
        Switch(COMPILE, model=torch.compile, context=_requiring_a_graph, slow=True),
        Switch(DDP, step=across_ranks, slow=True),
    ]


class _Checkpoints:
    """Checkpoints each repeated block, and declines if the loss reaches none of them."""

    def __init__(self, *, reentrant: bool) -> None:
        self.reentrant, self._reached = reentrant, False

    def switch(self, value: str) -> Switch:
        return Switch(CHECKPOINT, value, model=self._wrap, context=self._requiring_a_call)

    def _wrap(self, model: nn.Module) -> None:
        blocks = dict.fromkeys(_repeated_blocks(model))  # a shared block is wrapped only once
        if not blocks:
            raise Declined("the model has no repeated blocks to checkpoint")
        all_train = all(weight.requires_grad for weight in model.parameters())
        for block in blocks:
            block.forward = partial(self._call, block.forward, all_train)

    def _call(
        self, forward: Callable[..., Any], all_train: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._reached = True
        if self.reentrant:
            return _reentrant(forward, all_train, args, kwargs)
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)

    @contextmanager
    def _requiring_a_call(self) -> Iterator[None]:
        self._reached = False
        yield
        if not self._reached:
            raise Declined("the loss never calls the model's repeated blocks")


def _repeated_blocks(parent: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules with weights that are in a list or have siblings of their class."""
    children = [x for x in parent.children() if next(x.parameters(), None) is not None]
    of_class = Counter(map(type, children))
    for child in children:
        repeats, is_leaf = of_class[type(child)] > 1, next(child.children(), None) is None
        if isinstance(parent, nn.ModuleList):
            is_block = True
        else:
            is_block = repeats and (isinstance(parent, nn.Sequential) or not is_leaf)
        if is_block and not isinstance(child, nn.ModuleList | nn.ModuleDict | nn.ParameterList):
            yield child
        else:
            yield from _repeated_blocks(child)


def _reentrant(
    forward: Callable[..., Any], all_train: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call `forward` in a reentrant checkpoint, which needs flat arguments and results."""
    inputs, input_tree = tree_flatten((args, kwargs))
    if all_train and not any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        # The block's input is the batch itself, so a script must set requires_grad on it, and so do
        # we. Behind frozen weights we don't, because scripts often forget it there and the gate
        # should catch that.
        if not any(map(_is_float, inputs)):
            return forward(*args, **kwargs)
        inputs = [x.detach().requires_grad_() if _is_float(x) else x for x in inputs]
    output_trees = []

    def flat_forward(*flat: Any) -> tuple[Any, ...]:
        args, kwargs = tree_unflatten(flat, input_tree)
        outputs, tree = tree_flatten(forward(*args, **kwargs))
        output_trees.append(tree)
        return tuple(outputs)

    outputs = checkpoint(flat_forward, *inputs, use_reentrant=True)
    return tree_unflatten(outputs, output_trees[0])


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def in_micro_batches(step: Step, model: nn.Module, batch: Any, loss: Loss) -> tuple[Tensor, float]:
    totals, counts = zip(*(step(model, part, loss) for part in halves(batch)), strict=True)
    return torch.stack(totals).sum(), sum(counts)


def across_ranks(
    step: Step, model: nn.Module, batch: Any, loss: Loss, *, find_unused: bool = True
) -> tuple[Tensor, float]:
    """The step of one of two DDP ranks. It returns their mean, as DDP does for the gradients."""
    if sample_count(batch) < 2:
        raise Declined("the batch has only one sample")
    # DDP prints a warning if it looks for unused weights and finds none, so give it one.
    spare = nn.Parameter(next(model.parameters()).new_zeros(1), requires_grad=find_unused)
    model.register_parameter("never_used", spare)
    replica = _Replica(model, find_unused_parameters=find_unused)
    calls = []
    replica.register_forward_pre_hook(lambda *_: calls.append(True))
    total, count = step(replica, halves(batch)[dist.get_rank()], loss)
    if not calls:
        raise Declined("the loss never calls the model itself, so DDP would take no part")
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
