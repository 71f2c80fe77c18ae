"""What a step measured. It stays on the device until someone reads it, so the host runs ahead."""

import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from orthotrain.errors import RunFailed
from orthotrain.runs.run import Run
from orthotrain.system.turns import give_way


class Metrics(Mapping[str, float]):
    """A step's figures, by tags such as train/loss. Reading one waits for that step to end."""

    def __init__(
        self, known: dict[str, float], tags: list[str], values: Tensor, wait: Callable[[], None]
    ) -> None:
        self._figures, self._tags, self._values, self._wait = known, tags, values, wait

    def __getitem__(self, tag: str) -> float:
        return self._read()[tag]

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())

    def __repr__(self) -> str:
        return repr(self._read())

    def _read(self) -> dict[str, float]:
        if self._tags:
            self._wait()
        return self._figures


class UnreadSteps:
    """The steps whose figures are still on the device. None of them goes unchecked."""

    MOST = 100

    def __init__(self, run: Run) -> None:
        self.run = run
        self._steps: list[Metrics] = []

    def add(self, known: dict[str, float], tags: list[str], values: Tensor) -> Metrics:
        self._steps.append(metrics := Metrics(known, tags, values, self.read))
        if len(self._steps) == self.MOST:
            self.read()
        give_way()
        return metrics

    def read(self) -> None:
        """Wait for the device. Fail at the first step whose loss or gradients aren't finite."""
        if not self._steps:
            return
        give_way(waits=True)
        result, values = self.run.result, iter(torch.cat([x._values for x in self._steps]).tolist())
        steps, self._steps = self._steps, []
        for metrics in steps:
            metrics._figures |= {tag: next(values) for tag in metrics._tags}
            metrics._tags = []
        for number, metrics in enumerate(steps, start=result.steps - len(steps) + 1):
            loss, problem = metrics["train/loss"], None
            if not math.isfinite(metrics["train/grad_norm"]):
                del metrics._figures["train/grad_norm"]
                # fp16 skips a step that overflows, and lowers its scale.
                problem = None if "train/loss_scale" in metrics else "The gradients are not finite"
            if not math.isfinite(loss):
                problem = f"The loss is not finite ({loss})"
            if problem:
                result.steps = number - 1
                raise divergence_error(self.run, f"{problem} at step {number}")
            result.train_loss = loss
            result.first_loss = loss if number == 1 else result.first_loss


def divergence_error(run: Run, what: str) -> RunFailed:
    named = [op for op, name in run.config.ops.items() if name != "auto"]
    settings = [f"ops.{op}={run.ops.names[op]}" for op in named]
    settings += [f"trainer.device={run.ops.device}", f"trainer.precision={run.result.precision}"]
    return RunFailed(
        f"{what}, so the run has diverged.\nLower optimizer.lr, or see whether an implementation "
        f"is at fault:\n  orthotrain gate {' '.join(settings)}"
    )
