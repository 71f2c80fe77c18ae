"""Hooks optimizers and modules, and writes what one process holds at its first steps.

A tensor's key is `STEP/KIND/NAME`. Step 0 is the start, and step k a weight's k-th update.
"""

from __future__ import annotations

import functools
import json
import os
import sys
import time
import traceback
import warnings
import weakref
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from . import dropout
from .files import FileGuard
from .gradients import GradientWatch
from .inputs import data_in, describe, tensors_in
from .models import Models, pair_names
from .tensors import TensorReader, TensorWriter, assign, gathered, sketch

SETTINGS = ["lr", "weight_decay", "betas", "eps", "momentum", "dampening", "alpha"]
MOST_SKIPS = 100  # by then a GradScaler has tried every scale that could help
_PRECISIONS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def install(request: dict[str, Any], guard: FileGuard) -> None:
    """Nothing is hooked until there is an optimizer, which a launcher never makes."""
    dropout.patch_functions()
    recorder, construct = Recorder(request), Optimizer.__init__

    @functools.wraps(construct)
    def construct_and_watch(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        construct(optimizer, *args, **kwargs)
        if not guard.is_training:
            guard.is_training = True
            recorder.add_hooks()
        recorder.apart(recorder.on_optimizer)(optimizer)

    Optimizer.__init__ = construct_and_watch  # type: ignore[method-assign,assignment]
    clip, clip_with_norm = nn.utils.clip_grad_norm_, nn.utils.clip_grads_with_norm_

    backward = torch.autograd.backward

    def tell(method: Callable[..., Any], *args: Any) -> None:
        if guard.is_training and not torch.compiler.is_compiling():
            recorder.apart(method)(*args)

    @functools.wraps(clip)
    def noting_clip(parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Tensor:
        weights = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        norm: Tensor = clip(weights, max_norm, *args, **kwargs)
        tell(recorder.after_clipping, weights, norm, max_norm)
        return norm

    @functools.wraps(clip_with_norm)  # Accelerate's way to clip
    def noting_clip_with_norm(
        parameters: Any, max_norm: float, total_norm: Tensor, *args: Any, **kwargs: Any
    ) -> None:
        weights = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        clip_with_norm(weights, max_norm, total_norm, *args, **kwargs)
        tell(recorder.after_clipping, weights, total_norm, max_norm)

    @functools.wraps(backward)
    def noting_backward(*args: Any, **kwargs: Any) -> None:
        tell(recorder.watch.before_backward)
        backward(*args, **kwargs)
        tell(recorder.watch.after_backward)

    torch.autograd.backward = noting_backward
    nn.utils.clip_grad_norm_ = nn.utils.clip_grad.clip_grad_norm_ = noting_clip
    nn.utils.clip_grads_with_norm_ = noting_clip_with_norm


class Recorder:
    models: Models
    writer: TensorWriter

    def __init__(self, request: dict[str, Any]) -> None:
        self.request, self.folder = request, Path(request["folder"])
        self.optimizers: list[weakref.ref[Optimizer]] = []
        self.pid: int | None = None  # set at the start, so that a forked loader records nothing
        self.loaded: set[int] = set()
        self.updates: Counter[str] = Counter()  # of each weight
        self.steps: Counter[int] = Counter()  # of each optimizer
        self.depth = 0  # one optimizer's step may call another's
        self.stepping: dict[str, Tensor] = {}
        self.inputs: list[dict[str, Any]] = []  # since the last step
        self.clips: list[float] = []  # since the last step: each gradient norm over its limit
        self.watch = GradientWatch()
        self.outermost: tuple[nn.Module, list[Tensor]] | None = None
        self.precisions: set[str] = {"fp32"}
        self.facts: dict[str, Any] = {
            "steps": 0,
            "skips": 0,
            "samples": {},
            "clips": {},
            "settings": {},
            "handling": {},
        }

    def apart(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Keep a method from the compiler, and its errors from the program, which might save."""

        def hook(*args: Any) -> Any:
            if self.pid not in (None, os.getpid()) or torch.utils.data.get_worker_info():
                return None
            try:
                return method(*args)
            except Exception as error:
                traceback.print_exc()
                self.refuse(f"Recording failed with {type(error).__name__}: {error}")

        disabled: Callable[..., Any] = torch.compiler.disable(hook)
        return disabled

    def add_hooks(self) -> None:
        before, after = self.apart(self.before_call), self.apart(self.after_call)

        # Compiled code stays as it would be, and is seen only from outside.
        def before_call(module: nn.Module, args: Any) -> None:
            if not torch.compiler.is_compiling():
                before(module)

        def after_call(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            if not torch.compiler.is_compiling():
                after(module, (args, kwargs), output)

        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        nn.modules.module.register_module_forward_pre_hook(before_call)
        nn.modules.module.register_module_forward_hook(after_call, with_kwargs=True)
        register_optimizer_step_pre_hook(self.apart(self.before_step))
        register_optimizer_step_post_hook(self.apart(self.after_step))
        scaled_step = torch.amp.grad_scaler.GradScaler.step

        @functools.wraps(scaled_step)
        def step_or_skip(scaler: Any, *args: Any, **kwargs: Any) -> Any:
            taken = sum(self.steps.values())
            result = scaled_step(scaler, *args, **kwargs)
            if scaler.is_enabled():
                self.apart(self.after_scaler)(scaler, sum(self.steps.values()) == taken)
            return result

        torch.amp.grad_scaler.GradScaler.step = step_or_skip  # type: ignore[method-assign,assignment]

    def trained(self) -> list[Tensor]:
        alive = filter(None, (reference() for reference in self.optimizers))
        return [x for optimizer in alive for x in _weights_of(optimizer)]

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizers.append(weakref.ref(optimizer))
        # No module's call may be seen before the first step, so load the weights now as well.
        is_new = any(id(x) not in self.loaded for x in _weights_of(optimizer))
        if self.request["like"] and self.pid is None and is_new:
            self.load(Models(self.trained()))

    def load(self, models: Models) -> list[str]:
        """Take another run's starting weights. Returns the weights that only one of them has."""
        source = TensorReader(Path(self.request["like"]))
        unpaired = []
        for kind, tensors in ("weight", models.weights), ("buffer", models.current_buffers()):
            ready = {k: x for k, x in tensors.items() if not (nn.parameter.is_lazy(x) or x.is_meta)}
            theirs = source.shapes(kind)
            pairs = pair_names({name: list(x.shape) for name, x in ready.items()}, theirs)
            for name, other in pairs.items():
                value = source.read(f"0/{kind}/{other}")
                if kind == "weight" and self.request["noise"] and value.is_floating_point():
                    value = _perturbed(value, self.request["noise"], self.request["salt"] + other)
                assign(tensors[name], value)
                self.loaded.add(id(tensors[name]))
            if kind == "weight":
                unpaired = sorted((tensors.keys() - pairs) | (theirs.keys() - set(pairs.values())))
        return unpaired

    def start(self, *, in_time: bool) -> None:
        self.pid, self.models = os.getpid(), Models(self.trained())
        self.rank, ranks = _place()
        if int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) < ranks:
            self.refuse("Its ranks are on several machines. Record it on one.")
        if any(nn.parameter.is_lazy(x) for x in self.models.weights.values()):
            self.refuse("A lazy module has no weights yet. Call it before making the optimizer.")
        self.own = self.folder / f"rank-{self.rank}"
        if self.own.exists():
            self.refuse("Several of its processes train, and they aren't ranks of one job.")
        self.own.mkdir()
        self.writer = TensorWriter(self.own)
        self.facts["ranks"] = ranks
        dropout.patch_modules(self.models.modules)
        with torch.inference_mode(False), torch.no_grad():
            if self.request["like"] and in_time and (unpaired := self.load(self.models)):
                self.refuse(
                    f"It can't take the recorded weights: {unpaired[0]} has no counterpart."
                )
            self.write(0, "weight", self.models.weights)
            self.write(0, "buffer", self.models.current_buffers())
        self.note_precisions(self.models.weights)

    def before_call(self, module: nn.Module) -> None:
        if self.outermost is None and next(module.parameters(), None) is not None:
            if self.pid is None:
                if not self.trained():
                    return
                self.start(in_time=True)
            self.outermost = module, _generator_states()

    def after_call(self, module: nn.Module, arguments: Any, output: Any) -> None:
        results = [x for _, x in tensors_in(output) if x.requires_grad]
        if self.outermost and self.outermost[0] is module:
            if results and not all(map(torch.equal, self.outermost[1], _generator_states())):
                self.facts["draws"] = True
            self.outermost = None
        if self.pid is None or not results:
            return
        self.note_precisions(results)
        name, data = self.models.module_names.get(id(module)), data_in(arguments)
        if name is not None and data is not None:
            seen = {"module": name, "id": id(module), "trained": False, **describe(data)}
            self.inputs.append(seen)
            # Evaluation and recomputation call modules too, but no gradient comes back to them.
            for x in results:
                if x.grad_fn:
                    x.grad_fn.register_prehook(lambda _: seen.update(trained=True))

    def note_precisions(self, tensors: Any) -> None:
        for _, x in tensors_in(tensors):
            self.precisions.add(_PRECISIONS.get(x.dtype, "fp32"))
            device = x.device.type
            if torch.amp.autocast_mode.is_autocast_available(device) and torch.is_autocast_enabled(
                device
            ):
                self.precisions.add(_PRECISIONS.get(torch.get_autocast_dtype(device), "fp32"))
            if x.is_cuda and _allows_tf32(convolves=x.ndim > 3):
                self.precisions.add("tf32")

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        self.depth += 1
        if self.depth > 1:
            return None
        if self.steps[id(optimizer)] == self.request["steps"]:  # the others lag, or never step
            self.finish()
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self.on_gradients(optimizer)
        pending = [optimizer]

        def closure_then_record() -> Any:  # Lightning runs forward and backward in here
            loss = closure()
            if pending:
                self.apart(self.on_gradients)(pending.pop())
            return loss

        if len(args) > 1:
            return (args[0], closure_then_record, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_record}

    def on_gradients(self, optimizer: Optimizer) -> None:
        if self.pid is None:
            self.start(in_time=False)
        # A GradScaler leaves it to a fused optimizer to skip the step, and to unscale.
        if getattr(optimizer, "found_inf", False):
            return
        scale = getattr(optimizer, "grad_scale", None)
        for group in optimizer.param_groups:
            settings = {key: _numbers(group[key]) for key in SETTINGS if key in group}
            for x in group["params"]:
                name = self.models.names.get(id(x))
                if name is None:
                    self.refuse("An optimizer steps a weight that was made after training began.")
                step = self.updates[name] + 1
                if step <= self.request["steps"] and (x.requires_grad or x.grad is not None):
                    self.stepping[name] = x
                    self.facts["settings"][f"{step}/{name}"] = settings
                    self.facts["handling"][f"{step}/{name}"] = self.watch.take(x)
                    if x.grad is not None:
                        gradient = x.grad if scale is None else x.grad / float(scale)
                        self.write(step, "gradient", {name: gradient})
        self.steps[id(optimizer)] += 1
        self.note_precisions(self.stepping)

    def after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self.depth -= 1
        if self.depth or not self.stepping:
            return
        self.updates.update(self.stepping.keys())
        self.watch.after_step(self.stepping.values())
        for name, x in self.stepping.items():
            self.write(self.updates[name], "weight", {name: x})
        step = max(self.updates[name] for name in self.stepping)
        if step > self.facts["steps"]:
            self.facts["steps"] = step
            self.write(step, "buffer", self.models.current_buffers())
        samples = self.facts["samples"].setdefault(step, [])
        samples += [seen for seen in self.inputs if seen.pop("trained")]
        self.facts["clips"].setdefault(step, []).extend(self.clips)
        self.stepping, self.inputs, self.clips, self.outermost = {}, [], [], None
        names = (self.models.names.get(id(x), "") for x in self.trained() if x.requires_grad)
        if all(self.updates[name] >= self.request["steps"] for name in names):
            self.finish()
        self.write_index()  # the program may end by itself, before the last step

    def after_clipping(self, weights: list[Tensor], norm: Tensor, limit: float) -> None:
        if 0 < limit < float("inf"):
            self.clips.append(float(gathered(norm)) / float(limit))
            self.watch.after_clipping(weights if self.clips[-1] > 1 else [])

    def after_scaler(self, scaler: Any, skipped: bool) -> None:
        self.facts["loss_scale"] = scaler.get_scale()
        if skipped:
            self.inputs, self.clips = [], []
            self.facts["skips"] += 1
            if self.facts["skips"] == MOST_SKIPS:
                self.refuse(f"Its GradScaler skipped {MOST_SKIPS} steps: no gradient was finite.")

    def write(self, step: int, kind: str, tensors: dict[str, Tensor]) -> None:
        """One tensor at a time, so that a model never has to fit in memory twice."""
        for name, x in tensors.items():
            whole = gathered(x)
            self.writer.write(f"{step}/{kind}/{name}", sketch(whole) if self.rank else whole)

    def write_index(self) -> None:
        facts = {**self.facts, "precisions": sorted(self.precisions), "tensors": self.writer.index}
        (self.own / "index.partial").write_text(json.dumps(facts))
        (self.own / "index.partial").replace(self.own / "index.json")

    def finish(self) -> NoReturn:
        self.write_index()
        self.halt(f"done-{self.rank}-of-{self.facts['ranks']}", "")

    def refuse(self, reason: str) -> NoReturn:
        self.halt("refused", reason)

    def halt(self, name: str, text: str) -> NoReturn:
        """Wait to be killed. Exiting would run the program's clean-up, or upset other ranks."""
        try:
            (partial := self.folder / f"partial-{os.getpid()}").write_text(text)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            try:
                partial.replace(self.folder / name)
                while Path(f"/proc/{self.request['parent']}").exists():
                    time.sleep(0.2)
            finally:
                os._exit(1)


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"]]


def _place() -> tuple[int, int]:
    """This process's rank, and how many there are. Ranks that never meet have no group."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def _perturbed(x: Tensor, size: float, seed: str) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
    factors = torch.empty(x.shape, dtype=torch.float32, device="cpu")
    return x * factors.uniform_(-1, 1, generator=generator).mul_(size).add_(1)


def _generator_states() -> list[Tensor]:
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *on_gpu]


def _allows_tf32(*, convolves: bool) -> bool:
    kinds: list[Any] = [torch.backends.cuda.matmul]
    kinds += [torch.backends.cudnn.conv] if convolves else []  # type: ignore[attr-defined]
    return any(kind.fp32_precision == "tf32" for kind in kinds)


def _numbers(value: Any) -> list[float]:
    values = value if isinstance(value, (list, tuple)) else [value]
    return [float(x) for x in values if isinstance(x, (int, float, Tensor))]
