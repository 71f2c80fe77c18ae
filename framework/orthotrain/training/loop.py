"""The training loop. Every rank runs it, and the first one writes and reports."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from orthotrain.config import as_typed
from orthotrain.data import Batches
from orthotrain.distributed.sharding import whole
from orthotrain.distributed.world import World
from orthotrain.errors import Interrupted, RunFailed
from orthotrain.logs import explain
from orthotrain.optim import learning_rate
from orthotrain.registry import Registry
from orthotrain.runs.checkpoints import OPTIMIZER, WEIGHTS, save_checkpoint
from orthotrain.runs.folder import RESULT, write_json
from orthotrain.runs.result import RunResult, failure_status
from orthotrain.runs.run import Run
from orthotrain.signals import StopRequest, deferring_signals
from orthotrain.training.evaluation import sample_text, validation_loss
from orthotrain.training.graphs import WARM_UP_CALLS
from orthotrain.training.listeners import Audience, Listener
from orthotrain.training.memory import peak_memory, reset_peak_memory
from orthotrain.training.meter import Meter, flops_per_token, peak_flops
from orthotrain.training.profiling import PROFILED_STEPS, Profiler
from orthotrain.training.progress import Progress
from orthotrain.training.step import TrainStep

log = logging.getLogger(__name__)

WARM_UP_STEPS = WARM_UP_CALLS + 1  # they compile kernels and capture the graph
RESULT_SECONDS = 5.0  # between writes of result.json at log steps


@dataclass(frozen=True)
class Prepared:
    run: Run
    batches: Batches
    train_step: TrainStep
    world: World
    registry: Registry


class Loop:
    def __init__(self, prepared: Prepared, listeners: Sequence[Listener]) -> None:
        run, config = prepared.run, prepared.run.config
        self.run, self.batches, self.train_step = run, prepared.batches, prepared.train_step
        self.world, self.registry = prepared.world, prepared.registry
        self.leads = self.world.rank == 0
        self.audience = Audience(run, [], None)
        if self.leads:
            self.audience = Audience(run, [Progress(), *listeners], self.registry)

        warm = run.step + WARM_UP_STEPS + PROFILED_STEPS * config.trainer.profile
        warm = min(warm, config.trainer.steps)
        tokens = config.trainer.batch_size * config.model.sequence_length
        self.meter = Meter(tokens, run.step, warm)
        folder = run.folder if config.trainer.profile and self.leads else None
        first = max(warm - PROFILED_STEPS, run.step) + 1
        self.profiler = Profiler(folder, run.ops.device, first)
        peak = peak_flops(run.ops.device, run.ops.dtype)
        # Tokens a second at full utilisation.
        self.top_speed = peak and peak * self.world.size / flops_per_token(run.model, config.model)
        self._unread: list[Tensor] = []  # each step's (loss, gradient norm), still on the device
        self._written = 0.0

    def __call__(self) -> RunResult:
        result = self.run.result
        try:
            self._write_result()
            self.audience.tell("on_start")
            with deferring_signals() as request:
                self._train(request)
                self._sample()
            result.status = "finished"
            self._write_result()
        except BaseException as error:
            result.status = failure_status(error)
            with suppress(OSError):  # a full disk must not hide the error that it caused
                self._write_result()
            raise
        finally:
            self.profiler.finish()
            self.audience.tell("on_end")
        return result

    def _train(self, request: StopRequest) -> None:
        run, trainer = self.run, self.run.config.trainer
        reset_peak_memory(run.ops.device)
        self.meter.restart(run.step)
        for step in range(run.step + 1, trainer.steps + 1):
            self.profiler.before(step)
            self._unread.append(self.train_step(step, *self.batches.train(step)))

            signal, last = self.world.largest(request.signal), step == trainer.steps
            logs = last or _is_due(step, trainer.log_every)
            validates = last or _is_due(step, trainer.eval_every)
            saves = last or _is_due(step, trainer.checkpoint_every) or bool(signal)
            warmed = step == self.meter.warm_step
            if not (logs or validates or saves or warmed):
                continue  # the host runs on, ahead of the device

            metrics = self._catch_up()
            if logs:
                self.audience.tell("on_step", metrics)
            if warmed:
                self.profiler.finish()
            if validates:
                self._validate()
            if saves:
                self._save("step")
            if validates or saves or time.monotonic() > self._written + RESULT_SECONDS:
                self._write_result()
            if validates or saves or warmed:
                self.meter.restart(step)
            if signal and not last:
                advice = f"Go on with {as_typed('resume', run.folder)}"
                raise Interrupted(f"Interrupted, and saved step {step}. {advice}", signal)
        if None in (run.result.val_loss, run.result.best_val_loss):  # resumed with no step to take
            self._validate()

    def _catch_up(self) -> dict[str, float]:
        """Wait for the device, check each step since the last time, and measure the latest."""
        run, result, config = self.run, self.run.result, self.run.config
        readings = torch.stack(self._unread).tolist()
        self._unread.clear()
        for loss, norm in readings:
            if not math.isfinite(loss):
                raise self._diverged(f"The loss is not finite ({loss}) at step {run.step + 1}")
            if not math.isfinite(norm) and not self.train_step.optimizer.scales_loss:
                raise self._diverged(f"The gradients are not finite at step {run.step + 1}")
            result.steps, result.train_loss = result.steps + 1, loss
        self.meter.lap(run.step)
        result.tokens_per_second = self.meter.steady
        result.cuda_graphs = self.train_step.uses_graphs
        result.peak_memory_bytes = used = self.world.largest(peak_memory(run.ops.device))
        metrics = {
            "train/loss": loss,
            "train/lr": learning_rate(config.optimizer, run.step, config.trainer.steps),
            "perf/tokens_per_second": self.meter.latest,
            "perf/peak_memory_gib": used / 2**30,
        }
        if math.isfinite(norm):  # fp16 skips a step that overflows, and lowers its scale
            metrics["train/grad_norm"] = norm
        if self.train_step.optimizer.scales_loss:
            metrics["train/loss_scale"] = float(self.train_step.optimizer.loss_scale)
        result.utilisation = self.top_speed and self.meter.steady / self.top_speed
        if self.top_speed:
            metrics["perf/utilisation"] = self.meter.latest / self.top_speed
        return metrics

    def _validate(self) -> None:
        run, result = self.run, self.run.result
        batches = self.batches.validation(run.config.trainer.eval_tokens)
        loss = validation_loss(run, batches, self.world)
        if not math.isfinite(loss):
            raise self._diverged(f"The validation loss is not finite ({loss}) at step {run.step}")
        is_best = result.best_val_loss is None or loss < result.best_val_loss
        result.val_loss = loss
        result.best_val_loss = loss if is_best else result.best_val_loss
        self.audience.tell("on_validation", loss)
        if is_best:
            self._save("best")

    def _save(self, kind: str) -> None:
        tensors = {WEIGHTS: self._gathered(self.run.model.state_dict())}
        if kind == "step":
            tensors[OPTIMIZER] = self._gathered(self.train_step.optimizer.state())
        if self.leads:
            folder = save_checkpoint(self.run, kind, self.batches.corpus.fingerprint, tensors)
            self.audience.tell("on_checkpoint", folder)

    def _sample(self) -> None:
        if not self.run.config.trainer.sample_tokens:
            return
        weights = self._gathered(self.run.model.state_dict())
        if self.leads:
            try:
                text = sample_text(self.run, weights, self.registry)
            except Exception as error:  # the training is done and saved, whatever this does
                log.warning("No sample could be generated: %s", explain(error))
            else:
                self.audience.tell("on_sample", text)

    def _gathered(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Whole and on the CPU in the first rank. The others only help, and keep nothing."""
        wholes = ((name, whole(x)) for name, x in tensors.items())
        return {name: x.cpu().contiguous() for name, x in wholes if self.leads}

    def _write_result(self) -> None:
        if self.leads:
            write_json(self.run.folder / RESULT, asdict(self.run.result))
        self._written = time.monotonic()

    def _diverged(self, what: str) -> RunFailed:
        run = self.run
        named = [op for op, name in run.config.ops.items() if name != "auto"]
        settings = [f"ops.{op}={run.ops.names[op]}" for op in named]
        settings += [
            f"trainer.device={run.ops.device}",
            f"trainer.precision={run.result.precision}",
        ]
        return RunFailed(
            f"{what}.\nLower optimizer.lr, or see whether an implementation is at fault:\n"
            f"  orthotrain gate {' '.join(settings)}"
        )


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
