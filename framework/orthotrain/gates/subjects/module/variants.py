"""A copy of the user's model with some switches on, and one forward and backward pass of it."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from orthotrain.errors import Declined, UsageError, one_line
from orthotrain.gates.engine.bounds import Observation, is_gradient
from orthotrain.gates.engine.checks import Mismatch
from orthotrain.gates.engine.state import (
    generator_states,
    products_are_coarse,
    python_generator_states,
    seed_generators,
)
from orthotrain.gates.subjects.module.batches import map_tensors, sample_count, tensors_in
from orthotrain.gates.subjects.module.copies import PatchedCopy, at_least_fp32
from orthotrain.gates.subjects.module.subject import Loss, Step, Switch
from orthotrain.gates.subjects.module.switches import AUTOCAST

# Like a GradScaler, an fp16 pass lowers its loss scale until its gradients are finite.
BACK_OFF, MOST_BACK_OFFS = 16, 4
SMALLEST_FP16 = 2.0**-24


class Refused(Declined):
    """Forward raised an error, or backward isn't implemented. Neither is a silent fault."""


@dataclass(frozen=True)
class Recipe:
    """All that a `Variant` is made from. It can be sent to another process."""

    model: nn.Module
    batch: Any
    loss: Loss
    seed: int
    device: torch.device
    switches: Sequence[Switch] = ()
    _: KW_ONLY
    given: nn.Module  # the user's own model, of which `model` may be a copy with other weights
    outputs: bool = False  # observe the model's outputs, and the gradients of the batch
    training: bool = True  # false puts the model in eval mode; true leaves its mode as it is
    widened: bool = False  # 16-bit weights and inputs become fp32
    loss_scale: float = 1.0  # the loss scale to start from, if the pass turns out to be in fp16


@dataclass
class Pass:
    """What one forward and backward pass gave, and what it did along the way."""

    observation: Observation = field(default_factory=dict)  # the loss, outputs and gradients
    epsilon: float = torch.finfo(torch.float32).eps  # of the coarsest dtype that it used
    underflow: float = 0.0  # the smallest gradient that fp16 could hold, or 0 without fp16
    count: float = 1.0  # what its summed loss and gradients were divided by
    is_mean: bool = False  # whether the loss gave a scalar, and no count
    functions: set[str] = field(default_factory=set)  # the autograd.Functions in its graph
    keeps_state: bool = False  # whether it changed a buffer
    generators: bytes = b""  # the state that it left PyTorch's generators in
    drew: bool = False  # whether it drew random numbers at all
    drew_in_python: bool = False  # from Python's or NumPy's generator, whose draws can't be read


class Variant:
    """A copy of the model with a recipe's switches on. Each pass starts from the same state.

    The constructor raises `Declined` if a switch can't be applied.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.device, self.seed = recipe, recipe.device, recipe.seed
        seed_generators(recipe.seed, self.device)
        self.copy = PatchedCopy(recipe.model, recipe.given, widened=recipe.widened)
        self.batch = map_tensors(_leaf, recipe.batch)
        if recipe.widened:
            self.batch = map_tensors(at_least_fp32, self.batch)
        for switch in recipe.switches:
            with _applying(switch):
                if switch.model:
                    self.copy.patch(switch.model)
                if switch.batch and (batch := switch.batch(self.batch)) is not None:
                    self.batch = batch
        self.model = model = self.copy.model if recipe.training else self.copy.model.eval()
        self.weights = self.copy.trained_weights()
        self._buffers = [(x, x.detach().clone()) for x in model.buffers()]
        attributes = [x for module in model.modules() for x in vars(module).values()]
        self._generators = {x: x.get_state() for x in attributes if isinstance(x, torch.Generator)}
        self._autocast_to: set[torch.dtype] = set()
        if any(switch.model for switch in recipe.switches):  # a patch may autocast inside forward
            for module in model.modules():
                if [*module.parameters(recurse=False)] and takes_hooks(module):
                    module.register_forward_pre_hook(self._note_autocast)
        self._scale, self._in_backward = recipe.loss_scale, False

    def run(self, *watchers: AbstractContextManager[Any], backward: bool = True) -> Pass:
        """Run one pass inside the contexts in `watchers`.

        With no watchers it does what a training loop would, and retries if fp16 overflows.
        """
        while True:
            seen = self._run(watchers, backward)
            gradients = (x for name, x in seen.observation.items() if is_gradient(name))
            may_lower = self._scale > self.recipe.loss_scale / BACK_OFF**MOST_BACK_OFFS
            overflowed = seen.underflow and not all(x.isfinite().all() for x in gradients)
            if watchers or not (overflowed and may_lower):
                return seen
            self._scale /= BACK_OFF

    def _run(self, watchers: Iterable[AbstractContextManager[Any]], backward: bool) -> Pass:
        recipe, seen, outputs = self.recipe, Pass(), list[Any]()
        step: Step = partial(self._step, seen, backward)
        for switch in recipe.switches:
            step = partial(switch.step, step) if switch.step else step
        batch = map_tensors(_leaf, self.batch)
        self._restart()
        before = generator_states(self.device), python_generator_states()
        with (
            self._errors_as_refusals(),
            warnings.catch_warnings(action="ignore"),
            ExitStack() as on,
        ):
            if recipe.outputs and takes_hooks(self.model):
                on.enter_context(self.model.register_forward_hook(lambda *x: outputs.append(x[2])))
            for switch in (switch for switch in recipe.switches if switch.context):
                with _applying(switch):
                    on.enter_context(switch.context())  # type: ignore[misc]
            for watcher in watchers:
                on.enter_context(watcher)
            total, seen.count = step(self.model, batch, recipe.loss)

        seen.keeps_state = any(not torch.equal(x, was) for x, was in self._buffers)
        seen.generators = generator_states(self.device)
        seen.drew_in_python = python_generator_states() != before[1]
        moved = (not torch.equal(x.get_state(), was) for x, was in self._generators.items())
        seen.drew = seen.generators != before[0] or seen.drew_in_python or any(moved)
        for name, y in tensors_in(outputs[0] if len(outputs) == 1 else outputs, "output"):
            if y.is_floating_point() or y.is_complex():
                seen.observation[name] = observed(y)
        seen.observation["loss"] = observed(total) / seen.count
        divisor = seen.count * (self._scale if seen.underflow else 1)
        seen.underflow /= divisor or 1
        inputs = dict(tensors_in(batch, "batch")) if recipe.outputs else {}
        requiring_grad = {name: x for name, x in inputs.items() if x.requires_grad} | self.weights
        in_order_of_backward = reversed(requiring_grad.items())
        for name, x in in_order_of_backward if backward else ():
            gradient = torch.zeros_like(x) if x.grad is None else x.grad
            seen.observation[f"grad {name}"] = observed(gradient) / divisor
        return seen

    def _step(
        self, seen: Pass, backward: bool, model: nn.Module, batch: Any, loss: Loss
    ) -> tuple[Tensor, float]:
        """The plain `Step`. A scalar loss is taken for a mean over the samples."""
        answer = loss(model, batch)
        seen.is_mean = isinstance(answer, Tensor)
        total, count = _total_and_count(answer, sample_count(batch))
        self._note_autocast()
        dtypes = self._autocast_to | {x.dtype for x in model.parameters() if x.is_floating_point()}
        tf32 = torch.finfo(torch.float16).eps * products_are_coarse()  # TF32 is as coarse as fp16
        seen.epsilon = max(seen.epsilon, tf32, *(torch.finfo(x).eps for x in dtypes))
        if torch.float16 in dtypes:
            seen.underflow = SMALLEST_FP16
        functions, leaves = _walk(total)
        seen.functions |= functions
        if leaves & set(self.recipe.given.parameters()):
            raise UsageError(
                "The loss reaches the model that you passed in, and the gates work on copies of "
                "it.\nHave the loss, each switch and any hooks use the model that they are given."
            )
        if backward and total.requires_grad:
            self._in_backward = True
            with ExitStack() as stack:
                if any(switch.name == AUTOCAST for switch in self.recipe.switches):
                    stack.enter_context(torch.autocast(self.device.type, enabled=False))
                for weight in leaves - {*model.parameters(), *self.model.parameters()}:
                    if isinstance(weight, nn.Parameter):  # the caller's own, such as a criterion's
                        stack.callback(setattr, weight, "grad", weight.grad)
                        weight.grad = None
                (total * self._scale if seen.underflow else total).backward()
            self._in_backward = False
        return total.detach(), count

    def _note_autocast(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and torch.is_autocast_enabled(self.device.type):
            self._autocast_to.add(torch.get_autocast_dtype(self.device.type))

    def _restart(self) -> None:
        self._in_backward = False
        self.model.zero_grad()
        torch.clear_autocast_cache()  # the caller's own autocast would keep it between passes
        for buffer, values in self._buffers:
            if not torch.equal(buffer, values):
                buffer.detach().copy_(values)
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


def takes_hooks(module: nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)


def observed(x: Tensor) -> Tensor:
    """A dense copy of real numbers, in at least fp32."""
    x = x.detach()
    x = x.to_padded_tensor(0.0) if x.is_nested else x.to_dense()
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x.to(torch.promote_types(x.dtype, torch.float32), copy=True)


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


def _total_and_count(answer: Any, samples: int) -> tuple[Tensor, float]:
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
