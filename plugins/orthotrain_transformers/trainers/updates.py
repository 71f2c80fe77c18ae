"""Takes a trainer's real optimizer steps on a copy, and checks the clipping, rate and update."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from orthotrain import Declined, Measure, UsageError
from orthotrain.gates import Mismatch, Note
from orthotrain_transformers.library import error_summary
from orthotrain_transformers.trainers import models
from orthotrain_transformers.trainers.batches import Batch
from orthotrain_transformers.trainers.step import Finished, Runner

EPSILON = torch.finfo(torch.float32).eps
ROUNDINGS = 64  # of a norm over every gradient, and of sums whose order a GPU doesn't fix
MOST_RATES = 100_000  # steps of the schedule that are walked through
REPLAYED = torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD
Measures = Iterator[Measure | Note]


@dataclass
class Updates:
    """The checks of what follows the gradients. They run in fp32, on the user's micro-batches."""

    runner: Runner
    models: nn.ModuleDict
    micro: list[Batch]
    settings: dict[str, Any]
    steps: int  # of the whole run

    def checks(self) -> list[tuple[dict[str, Any], Callable[[], Measures]]]:
        """Each check, with the argument that it blames."""
        trainer, arguments = self.runner.trainer, self.runner.trainer.args
        optimizer = {"optim": getattr(arguments.optim, "value", arguments.optim)}
        schedule = {"lr_scheduler_type": getattr(x := arguments.lr_scheduler_type, "value", x)}
        if trainer.optimizer is not None:
            optimizer = {"optimizers": type(models.unwrapped(trainer.optimizer)).__name__}
        if trainer.lr_scheduler is not None and not trainer._created_lr_scheduler:
            schedule = {"lr_scheduler": type(trainer.lr_scheduler).__name__}
        checks = [(optimizer, self.update), (schedule, self.schedule)]
        if arguments.max_grad_norm:
            checks.insert(0, ({"max_grad_norm": arguments.max_grad_norm}, self.clipping))
        return checks

    def clipping(self) -> Measures:
        """The limit is lowered until it acts, as it will at some step."""
        free = self._unclipped.gradients
        norm = _norm(*free.values())
        limit = min(self.runner.trainer.args.max_grad_norm, norm / 2)
        clipped, scale = self._train(limit, 1).gradients, limit / (norm + 1e-6)
        error = _norm(*(clipped.get(name, 0) - scale * x for name, x in free.items()))
        yield Measure("the clipped gradient", error, ROUNDINGS * EPSILON * limit, size=limit)

    def update(self) -> Measures:
        seen = self._unclipped
        if seen.left_out:
            raise Mismatch(f"the optimizer lacks {_some(seen.left_out)}, which should be trained")
        moves = {name: x - seen.before[name] for name, x in seen.after.items()}
        if not any(_rate(group) for group in seen.groups):
            raise Declined("the learning rate is 0")
        slope = sum(float((moves[name] * x).sum()) for name, x in seen.gradients.items())
        name, is_known = type(seen.optimizer).__name__, type(seen.optimizer) in REPLAYED
        if not (slope or is_known):  # it may only gather statistics, as SOAP's does
            raise Declined(f"the first step of {name} moves no weight")
        yield Measure("the fall in the loss, to first order", -slope, 0, at_least=True)
        if is_known:
            yield from _against_float64(seen)
        else:
            yield Note(f"The update of {name} goes downhill. Its rule wasn't checked.")
        stored = {name: self.runner.dtypes.get(f"model.{name}") for name in moves}
        lost = [
            (seen.after[name].to(dtype) == seen.before[name].to(dtype))[moves[name] != 0]
            for name, dtype in stored.items()
            if dtype
        ]
        if lost and (share := float(torch.cat(lost).float().mean())) > 0.01:
            yield Note(
                f"Even at the full learning rate, {share:.0%} of the trained 16-bit values don't "
                "move, since their update is smaller than their rounding. To train them, load the "
                "model in fp32 and set bf16=True."
            )

    def schedule(self) -> Measures:
        seen = self._unclipped
        scheduler = seen.scheduler
        if not hasattr(scheduler, "get_last_lr") or hasattr(scheduler, "patience"):
            raise Declined(f"{type(scheduler).__name__} doesn't go by the step's number")
        if models.unwrapped(scheduler.optimizer) is not seen.optimizer:
            raise Mismatch("the scheduler sets the rate of another optimizer")
        if seen.places != list(range(len(seen.places))):
            raise Mismatch(
                f"at the first optimizer steps, the scheduler had taken {seen.places} steps"
            )
        if self.steps > MOST_RATES:
            yield Note(f"Only the schedule's first {MOST_RATES:,} steps were checked.")
        rates = list(seen.rates)
        while len(rates) < min(self.steps, MOST_RATES):
            scheduler.step()
            rates.append(max(map(_rate, seen.optimizer.param_groups)))
        if not any(rates):
            raise Declined("the learning rate is 0")
        # A count of steps that rounds each epoch down is short by one for each.
        idle = next(count for count, rate in enumerate(reversed(rates)) if rate > 0)
        epochs = math.ceil(self.runner.trainer.args.num_train_epochs)
        yield Measure(f"last steps with a rate of 0, out of {self.steps}", idle, epochs)

    @cached_property
    def _unclipped(self) -> "_Watcher":
        return self._train(math.inf, min(2, self.steps))

    def _train(self, limit: float, count: int) -> "_Watcher":
        watcher = _Watcher(count)
        try:
            self.runner.train(self.models, self.micro, self.settings, watcher, self.steps, limit)
        except UsageError:
            raise
        except Exception as error:  # it may need a GPU, or the model's full size
            raise Declined(f"the optimizer's step raised {error_summary(error)}") from error
        if not watcher.gradients:
            raise Declined("the optimizer updates the weights during backward")
        return watcher


class _Watcher(transformers.TrainerCallback):  # type: ignore[misc]
    """Keeps the first step's tensors, and each step's rate. It ends training after `count`."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.rates: list[float] = []
        self.places: list[int] = []  # how far the scheduler had gone, at each step

    def on_train_begin(self, *_: Any, model: Any, optimizer: Any, **others: Any) -> None:
        self.optimizer, self.scheduler = models.unwrapped(optimizer), others["lr_scheduler"]
        self.weights = {name: x for name, x in model.named_parameters() if x.requires_grad}
        self.start = getattr(self.scheduler, "last_epoch", 0)

    def on_pre_optimizer_step(self, *_: Any, **others: Any) -> None:
        groups = self.optimizer.param_groups
        self.places.append(getattr(self.scheduler, "last_epoch", 0) - self.start)
        self.rates.append(max(map(_rate, groups)))
        if len(self.rates) > 1:
            return
        self.scheduled = [group.get("lr") for group in groups]
        for group in (group for group in groups if "initial_lr" in group):
            group["lr"] = group["initial_lr"]  # a warm-up starts at 0, which would show nothing
        self.groups = [dict(group) for group in groups]
        held = {x for group in groups for x in group["params"]}
        grads = {name: x.grad for name, x in self.weights.items() if x.grad is not None}
        self.gradients = {name: x.to_dense().clone() for name, x in grads.items()}
        self.left_out = [name for name in grads if self.weights[name] not in held]
        self.before = {name: x.detach().clone() for name, x in self.weights.items()}

    def on_optimizer_step(self, *_: Any, **others: Any) -> None:
        if len(self.rates) == 1:
            self.after = {name: x.detach().clone() for name, x in self.weights.items()}
            for group, rate in zip(self.optimizer.param_groups, self.scheduled, strict=True):
                group["lr"] = rate
        if len(self.rates) == self.count:
            raise Finished


def _against_float64(seen: _Watcher) -> Measures:
    """Replays the step with the optimizer's plain implementation."""
    exact = {x: seen.before[name].cpu().double() for name, x in seen.weights.items()}
    for name, gradient in seen.gradients.items():
        exact[seen.weights[name]].grad = gradient.cpu().double()
    plain = {"fused": False, "foreach": False, "capturable": False}
    groups = [
        group | plain | {"params": [exact[x] for x in group["params"] if x in exact]}
        for group in seen.groups
    ]
    type(seen.optimizer)(groups).step()
    # Adam divides by 1 - beta, which a kernel may round.
    most = max(1 / (1 - max(group.get("betas", [0.0]))) for group in seen.groups)
    for name, weight in seen.weights.items():
        want, size = exact[weight], _norm(exact[weight] - seen.before[name].cpu())
        bound = EPSILON * (2 * _norm(want) + (most + ROUNDINGS) * size)
        yield Measure(f"update {name}", _norm(seen.after[name].cpu() - want), bound, size=size)


def _rate(group: dict[str, Any]) -> float:
    return 1.0 if group.get("lr") is None else float(group["lr"])  # Adafactor may choose its own


def _norm(*tensors: Tensor) -> float:
    return math.hypot(*(float(x.double().norm()) for x in tensors))


def _some(names: list[str]) -> str:
    return ", ".join(names[:2]) + f" and {len(names) - 2} more" * (len(names) > 2)
