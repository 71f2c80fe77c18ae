"""A copy of the user's model with some switches on, its passes, and the process that it runs in."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from orthotrain import Declined, GeneratorState, RunFailed, UsageError
from orthotrain.gates import (
    Context,
    Host,
    Mismatch,
    Observation,
    generator_states,
    is_gradient,
    is_sharded,
    observed,
    observed_gradients,
    one_line,
    plain_state,
    products_are_coarse,
    seed_generators,
)
from orthotrain_modules.batches import (
    Rows,
    Samples,
    Sampling,
    map_tensors,
    sample_count,
    tensors_in,
)
from orthotrain_modules.subjects import Loss, Step, Switch, copy_of
from orthotrain_modules.switches import AUTOCAST, IN_RANKS

# Calls a function on the model, in whichever process has it, and returns each rank's answer.
Ask = Callable[[Callable[["SwitchedModel"], Any]], list[Any]]

# Like a GradScaler, an fp16 pass lowers its loss scale until its gradients are finite.
BACK_OFF, MOST_BACK_OFFS = 16, 4
SMALLEST_FP16 = 2.0**-24
LARGE_BUFFER = 2**16  # values; a larger buffer is observed only if the pass changes it
_WRAPPERS = re.compile(r"(^|(?<=\.))(_orig_mod|_checkpoint_wrapped_module)(\.|$)")
_until_exit = ExitStack()  # contexts that stay open for the rest of a worker's life


class Refused(Declined):
    """Forward raised an error, or backward isn't implemented. Neither is a silent fault."""


@dataclass
class Pass:
    """What one forward and backward pass gave, and what it did along the way."""

    observation: Observation = field(default_factory=dict)  # the loss, outputs and gradients
    epsilon: float = torch.finfo(torch.float32).eps  # of the coarsest dtype that it used
    underflow: float = 0.0  # the smallest gradient that fp16 could hold, or 0 without fp16
    in_fp32: set[str] = field(default_factory=set)  # gradients of layers seen only in fp32
    count: float = 1.0  # what its summed loss and gradients were divided by
    is_mean: bool = False  # whether the loss gave a scalar, and no count
    functions: set[str] = field(default_factory=set)  # the autograd.Functions in its graph
    keeps_state: bool = False  # whether it changed a buffer
    generators: bytes = b""  # the state that it left PyTorch's generators in
    drew: bool = False  # whether it drew random numbers at all
    drew_on_host: bool = False  # from Python's or NumPy's generator, whose draws can't be read

    @property
    def gradients(self) -> Observation:
        return {name: x for name, x in self.observation.items() if is_gradient(name)}


@dataclass(frozen=True)
class Blueprint:
    """All that a `SwitchedModel` is made from. It can be sent to another process."""

    model: nn.Module
    batch: Any
    loss: Loss
    seed: int
    device: torch.device
    switches: Sequence[Switch] = ()
    _: KW_ONLY
    given: nn.Module  # the user's own model, of which `model` may be a copy with other weights
    sampling: Sampling = field(default_factory=Rows)  # for the switches that split the batch
    buffers: bool = False  # observe the buffers that the model saves, as the pass leaves them
    outputs: bool = False  # observe the model's outputs, and the gradients of the batch
    training: bool = True  # false puts the model in eval mode; true leaves its mode as it is
    traced: bool = False  # observe what each module gives, too
    widened: bool = False  # 16-bit weights and inputs become fp32
    loss_scale: float = 1.0  # the loss scale to start from, if the pass turns out to be in fp16


class SwitchedModel:
    """A copy of the model with a blueprint's switches on. Each pass starts from the same state.

    The constructor raises `Declined` if a switch can't be applied.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint, self.device, self.seed = blueprint, blueprint.device, blueprint.seed
        seed_generators(blueprint.seed, self.device)
        self.copy = PatchedCopy(blueprint.model, blueprint.given, widened=blueprint.widened)
        self.batch = self._widened(map_tensors(_leaf, blueprint.batch))
        for switch in blueprint.switches:
            with _applying(switch):
                if switch.model:
                    self.copy.patch(switch.model)
                if switch.batch and (batch := switch.batch(self.batch)) is not None:
                    self.batch = batch
        self.model = model = self.copy.model if blueprint.training else self.copy.model.eval()
        self.weights = self.copy.trained_weights()
        self._buffers = {
            f"{prefix}.{key}".lstrip("."): _Buffer(module, key, x, x.detach().clone())
            for prefix, module in self.copy.modules().items()
            for key, x in module.named_buffers(recurse=False)
        }
        attributes = [x for module in model.modules() for x in vars(module).values()]
        self._generators = {x: x.get_state() for x in attributes if isinstance(x, torch.Generator)}
        self._autocast_to: set[torch.dtype] = set()
        self._layer_dtypes: dict[nn.Module, set[torch.dtype]] = {}
        if any(x.model for x in blueprint.switches):  # a patch may autocast inside forward
            for module in model.modules():
                if [*module.parameters(recurse=False)] and takes_hooks(module):
                    module.register_forward_hook(self._note_layer)
        self._scale, self._in_backward = blueprint.loss_scale, False
        self._samples_per_row = 1.0

    def run(self, *watchers: AbstractContextManager[Any], backward: bool = True) -> Pass:
        """Run one pass inside the contexts in `watchers`.

        With no watchers it does what a training loop would, and retries if fp16 overflows.
        """
        while True:
            seen = self._run(watchers, backward)
            may_lower = self._scale > self.blueprint.loss_scale / BACK_OFF**MOST_BACK_OFFS
            gradients = seen.gradients.values()
            overflowed = seen.underflow and not all(x.isfinite().all() for x in gradients)
            if watchers or not (overflowed and may_lower):
                return seen
            self._scale /= BACK_OFF

    def _run(self, watchers: Iterable[AbstractContextManager[Any]], backward: bool) -> Pass:
        blueprint, seen, outputs = self.blueprint, Pass(), list[Any]()
        step: Step = partial(self._step, seen, backward)
        for switch in (switch for switch in blueprint.switches if not switch.splits):
            step = partial(switch.step, step) if switch.step else step
        batch = given = map_tensors(_leaf, self.batch)
        if splitting := [x.step for x in blueprint.switches if x.step and x.splits]:
            step, given = partial(self._on_part, step), self._samples(batch)
            for outer in splitting:
                step = partial(outer, step)
        self._restart()
        before = GeneratorState(self.device)
        with (
            self._errors_as_refusals(),
            warnings.catch_warnings(action="ignore"),
            ExitStack() as on,
        ):
            if blueprint.outputs and takes_hooks(self.model):
                on.enter_context(self.model.register_forward_hook(lambda *x: outputs.append(x[2])))
            for switch in (switch for switch in blueprint.switches if switch.context):
                with _applying(switch):
                    on.enter_context(switch.context())  # type: ignore[misc]
            for watcher in watchers:
                on.enter_context(watcher)
            total, seen.count = step(self.model, given, blueprint.loss)

        in_fp32 = (x for x, dtypes in self._layer_dtypes.items() if dtypes == {torch.float32})
        own = {weight for layer in in_fp32 for weight in layer.parameters()}
        seen.in_fp32 = {f"grad {name}" for name, x in self.weights.items() if x in own}
        seen.keeps_state = any(buffer.has_changed for buffer in self._buffers.values())
        seen.generators = generator_states(self.device)
        seen.drew_on_host = not {"Python", "NumPy"}.isdisjoint(before.drawn_since())
        moved = (not torch.equal(x.get_state(), was) for x, was in self._generators.items())
        seen.drew = bool(before.drawn_since()) or any(moved)
        for name, y in tensors_in(outputs[0] if len(outputs) == 1 else outputs, "output"):
            if y.is_floating_point() or y.is_complex():
                seen.observation[name] = observed(y)
        seen.observation["loss"] = observed(total) / seen.count
        divisor = seen.count * (self._scale if seen.underflow else 1)
        seen.underflow /= divisor or 1
        inputs = dict(tensors_in(batch, "batch")) if blueprint.outputs else {}
        requiring_grad = {name: x for name, x in inputs.items() if x.requires_grad} | self.weights
        if backward:
            seen.observation |= observed_gradients(reversed(requiring_grad.items()), divisor)
        for name, buffer in self._buffers.items() if backward and blueprint.buffers else ():
            if buffer.is_saved and (buffer.has_changed or buffer.values.numel() <= LARGE_BUFFER):
                seen.observation[f"buffer {name}"] = observed(buffer.now)
        return seen

    def _samples(self, batch: Any) -> Samples:
        given = self.blueprint.sampling
        if isinstance(given, Rows):
            return given.of(batch)
        changes = [switch.batch for switch in self.blueprint.switches if switch.batch]
        return Samples(given.items, lambda items: self._widened(given.collate(items)), changes)

    def _widened(self, batch: Any) -> Any:
        return map_tensors(at_least_fp32, batch) if self.blueprint.widened else batch

    def _on_part(
        self, step: Step, model: nn.Module, part: Samples, loss: Loss
    ) -> tuple[Tensor, float]:
        batch = part.batch()
        self._samples_per_row = len(part) / (sample_count(batch) or 1)
        return step(model, batch, loss)

    def _step(
        self, seen: Pass, backward: bool, model: nn.Module, batch: Any, loss: Loss
    ) -> tuple[Tensor, float]:
        """The plain `Step`. A scalar loss is taken for a mean over the samples."""
        answer = loss(model, batch)
        seen.is_mean = isinstance(answer, Tensor)
        total, count = _total_and_count(answer, sample_count(batch) * self._samples_per_row)
        self._note_autocast()
        dtypes = self._autocast_to | {x.dtype for x in model.parameters() if x.is_floating_point()}
        tf32 = torch.finfo(torch.float16).eps * products_are_coarse()  # TF32 is as coarse as fp16
        seen.epsilon = max(seen.epsilon, tf32, *(torch.finfo(x).eps for x in dtypes))
        if torch.float16 in dtypes:
            seen.underflow = SMALLEST_FP16
        functions, leaves = _walk(total)
        seen.functions |= functions
        if leaves & set(self.blueprint.given.parameters()):
            raise UsageError(
                "The loss reaches the model that you passed in, and the gates work on copies of "
                "it.\nHave the loss, each switch and any hooks use the model that they are given."
            )
        if backward and total.requires_grad:
            self._in_backward = True
            with ExitStack() as stack:
                if any(switch.name == AUTOCAST for switch in self.blueprint.switches):
                    stack.enter_context(torch.autocast(self.device.type, enabled=False))
                for weight in leaves - {*model.parameters(), *self.model.parameters()}:
                    if isinstance(weight, nn.Parameter):  # the caller's own, such as a criterion's
                        stack.callback(setattr, weight, "grad", weight.grad)
                        weight.grad = None
                (total * self._scale if seen.underflow else total).backward()
            self._in_backward = False
        return total.detach(), count

    def _note_layer(self, module: nn.Module, args: Any, output: Any) -> None:
        self._note_autocast()
        if not (torch.compiler.is_compiling() or [*module.children()]):
            dtypes = {x.dtype for _, x in tensors_in((args, output)) if x.is_floating_point()}
            self._layer_dtypes.setdefault(module, set()).update(dtypes)

    def _note_autocast(self) -> None:
        if not torch.compiler.is_compiling() and torch.is_autocast_enabled(self.device.type):
            self._autocast_to.add(torch.get_autocast_dtype(self.device.type))

    def _restart(self) -> None:
        self._in_backward = False
        self.model.zero_grad()
        torch.clear_autocast_cache()  # the caller's own autocast would keep it between passes
        for buffer in self._buffers.values():
            buffer.restore()
        for generator, state in self._generators.items():
            generator.set_state(state)
        seed_generators(self.seed, self.device)

    @contextmanager
    def _errors_as_refusals(self) -> Iterator[None]:
        try:
            yield
        except (UsageError, Mismatch):
            raise
        except Exception as error:
            cannot = isinstance(error, NotImplementedError | torch.OutOfMemoryError)
            if self._in_backward and not cannot:
                raise
            raise Refused(f"it raised {one_line(error)}") from error


@dataclass(frozen=True, eq=False)
class _Buffer:
    """A buffer as it was at the start. A pass may write to it, or put another in its place."""

    module: nn.Module
    key: str
    tensor: Tensor
    values: Tensor

    @property
    def now(self) -> Tensor:
        found = getattr(self.module, self.key, None)
        return self.tensor if found is None else found

    @property
    def has_changed(self) -> bool:
        return not torch.equal(self.now, self.values)

    @property
    def is_saved(self) -> bool:
        """Whether it is in the state dict. Any other is a cache or a constant."""
        return self.key not in getattr(self.module, "_non_persistent_buffers_set", ())

    def restore(self) -> None:
        if self.is_saved and self.now is not self.tensor:
            setattr(self.module, self.key, self.tensor)
        if not torch.equal(self.tensor, self.values):
            self.tensor.detach().copy_(self.values)


class PatchedCopy:
    """A copy of `source`, which is the `given` model or a version of it with other weights."""

    def __init__(self, source: nn.Module, given: nn.Module, *, widened: bool) -> None:
        self.source, self.given, self.model = source, given, copy_of(source)
        if widened:
            self.model._apply(at_least_fp32)
        self._names = {module: name for name, module in self.model.named_modules()}
        self._weights = dict(self.model.named_parameters())
        self._trained = [name for name, x in self._weights.items() if x.requires_grad]

    def patch(self, change: Callable[[Any], object]) -> None:
        answer = change(self.model)
        parts = answer if isinstance(answer, tuple | list) else ()
        hides_one = any(isinstance(x, nn.Module) and x not in self.model.modules() for x in parts)
        if hides_one or (callable(answer) and not isinstance(answer, nn.Module)):
            raise Declined(
                f"model= returned a {type(answer).__name__}, and must return an nn.Module or "
                "change the model in place"
            )
        # In-place methods return their module, so a part of the model doesn't count as a new model.
        if not isinstance(answer, nn.Module) or answer in self.model.modules():
            return
        if set(answer.parameters()) & set(self.given.parameters()):
            raise Declined("it returned the model that you passed in, and not its copy")
        is_wrapper = set(answer.parameters()) & set(self.model.parameters())
        self.model = answer if is_wrapper else copy_of(answer)  # the caller may hold on to it

    def modules(self) -> dict[str, nn.Module]:
        """The copy's modules by name.

        A replacement takes the name of the module that it replaced.
        """
        named = {_WRAPPERS.sub("", name).rstrip("."): x for name, x in self.model.named_modules()}
        kept = {self._names[x]: x for x in named.values() if x in self._names}
        return {name: x for name, x in named.items() if x not in self._names} | kept

    def trained_weights(self) -> dict[str, nn.Parameter]:
        """The trained weights under their original names.

        A replaced weight is found by its path.
        """
        kept = set(self.model.parameters())
        by_name = {
            f"{prefix}.{name}".lstrip("."): x
            for prefix, module in self.modules().items()
            for name, x in module.named_parameters(recurse=False)
        }
        found = {}
        for name, old in self._weights.items():
            new = old if old in kept else by_name.get(name)
            if new is not None and new.shape == old.shape:
                found[name] = new
                if new.requires_grad and name not in self._trained:
                    raise Mismatch(f"{name} is frozen in the reference, and is trained here")
                # A replacement that was loaded from the given model needs this copy's weights.
                is_replaced = new is not old and not is_sharded(new)
                if is_replaced and torch.equal(new, self.given.get_parameter(name).to(new)):
                    new.detach().copy_(self.source.get_parameter(name))
            elif name in self._trained:
                raise Declined(
                    f"with the switches on, the model has no {tuple(old.shape)} weight {name}, so "
                    "their gradients can't be compared"
                )
        return {name: found[name] for name in self._trained}


@contextmanager
def hosting(blueprint: Blueprint, context: Context) -> Iterator[Ask]:
    """Make the model in this process, in a process of its own, or in each of two ranks."""
    ranks = 2 if any(switch.name in IN_RANKS for switch in blueprint.switches) else 1
    if ranks == 1 and not any(switch.isolated for switch in blueprint.switches):
        switched = SwitchedModel(blueprint)
        yield lambda function: [function(switched)]
        return
    make, threads = partial(_make_there, blueprint), max(1, torch.get_num_threads() // ranks)
    with ExitStack() as stack:
        try:
            host = stack.enter_context(closing(Host(make, context, ranks=ranks, threads=threads)))
            host.wait()
        except (Declined, Mismatch):
            raise
        except Exception as error:  # pickling the subject failed, or loading it in the worker did
            why = str(error).splitlines()[-1] if isinstance(error, RunFailed) else one_line(error)
            raise Declined(f"the subject can't be sent to another process ({why})") from error
        yield host.ask


def _make_there(blueprint: Blueprint) -> SwitchedModel:
    _until_exit.enter_context(plain_state(blueprint.device))
    rank = dist.get_rank() if dist.is_initialized() else 0
    return SwitchedModel(dataclasses.replace(blueprint, seed=(blueprint.seed + rank) % 2**64))


def takes_hooks(module: nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)


def at_least_fp32(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.bfloat16, torch.float16) else x


@contextmanager
def _applying(switch: Switch) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = error.reason if isinstance(error, Declined) else f"it raised {one_line(error)}"
        message = f"{switch} can't be applied: {reason}"
        raise Declined(message, setting=str(switch), reason=reason) from error


def _walk(total: Tensor) -> tuple[set[str], set[Tensor]]:
    """The names of the autograd.Functions in a loss's graph, and the tensors at its leaves."""
    nodes, waiting = set[Any](), [total.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    functions = {type(node).__name__ for node in nodes if isinstance(node, BackwardCFunction)}
    return functions, {node.variable for node in nodes if hasattr(node, "variable")}


def _total_and_count(answer: Any, samples: float) -> tuple[Tensor, float]:
    if isinstance(answer, Tensor) and answer.numel() == 1:
        return at_least_fp32(answer).reshape(()) * samples, samples
    if isinstance(answer, tuple) and len(answer) == 2:
        total, count = answer
        is_number = isinstance(count, Real) or (isinstance(count, Tensor) and count.numel() == 1)
        if isinstance(total, Tensor) and total.numel() == 1 and is_number:
            return at_least_fp32(total).reshape(()), float(count)
    got = f"shape {tuple(answer.shape)}" if isinstance(answer, Tensor) else type(answer).__name__
    raise UsageError(f"The loss must return a scalar tensor, or (sum, count). It gave {got}.")


def _leaf(x: Tensor) -> Tensor:
    return x.detach().clone().requires_grad_(x.requires_grad)
