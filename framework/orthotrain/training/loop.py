"""The training loop. Every rank runs it, and the first one writes and reports."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass
from typing import Protocol

import torch
from torch import Tensor

from orthotrain.batch import Batch
from orthotrain.config import as_typed
from orthotrain.data import Batches
from orthotrain.distributed.sharding import whole
from orthotrain.distributed.world import World
from orthotrain.errors import Interrupted, RunFailed
from orthotrain.logs import explain
from orthotrain.optim.loss_scaling import LEAST_LOSS_SCALE
from orthotrain.registry import Registry
from orthotrain.runs.checkpoints import OPTIMIZER, WEIGHTS, save_checkpoint
from orthotrain.runs.folder import RESULT, FolderLost, watching_folder, write_json
from orthotrain.runs.result import RunResult, failure_status
from orthotrain.runs.run import Run
from orthotrain.signals import StopRequest, deferring_signals
from orthotrain.training.evaluation import Scorer, sample_text
from orthotrain.training.graphs import WARM_UP_CALLS
from orthotrain.training.listeners import Listener, Listeners
from orthotrain.training.memory import peak_memory, reset_peak_memory
from orthotrain.training.meter import Meter, flops_per_token, peak_flops
from orthotrain.training.profiling import PROFILED_STEPS, Profiler
from orthotrain.training.progress import Progress
from orthotrain.training.randomness import restoring_generators, seed_step
from orthotrain.training.step import TrainStep

log = logging.getLogger(__name__)

WARM_UP_STEPS = WARM_UP_CALLS + 1  # steps that compile kernels and capture the CUDA graph
RESULT_SECONDS = 5.0  # the least time between two log steps' writes of result.json


@dataclass
class Audit:
    ratios: dict[str, float]  # each audited op's worst error over its bound
    failure: str | None  # the report of a call that failed


class Auditing(Protocol):
    """What the loop needs of the gates' auditor."""

    def is_due(self, step: int) -> bool: ...

    def __call__(self, step: int, batch: Batch) -> Audit: ...


class Loop:
    """Takes a run's remaining steps, and validates, saves and tells the listeners as it goes."""

    def __init__(
        self,
        run: Run,
        batches: Batches,
        train_step: TrainStep,
        auditor: Auditing,
        world: World,
        registry: Registry,
        listeners: Sequence[Listener],
    ) -> None:
        self.run, self.batches, self.train_step = run, batches, train_step
        self.auditor, self.world, self.registry = auditor, world, registry
        self.is_first_rank = world.rank == 0
        self.listeners = Listeners(run)
        if self.is_first_rank:
            self.listeners = Listeners(run, [Progress(), *listeners], registry.plugins)

        config = run.config
        self.scorer = Scorer(
            run.model, run.ops, run.tokenizer, world, config.trainer.micro_batch_size
        )

        # The run's speed is measured after the steps that warm up and those that are profiled.
        warm_step = run.step + WARM_UP_STEPS + PROFILED_STEPS * config.trainer.profile
        warm_step = min(warm_step, config.trainer.steps)
        tokens = config.trainer.batch_size * config.model.sequence_length
        self.meter = Meter(tokens, run.step, warm_step)
        trace_folder = run.folder if config.trainer.profile and self.is_first_rank else None
        first_profiled = max(warm_step - PROFILED_STEPS, run.step) + 1
        self.profiler = Profiler(trace_folder, run.ops.device, first_profiled)
        peak = peak_flops(run.ops.device, run.ops.dtype)
        self.peak_tokens_per_second = peak and peak * self.world.size / flops_per_token(
            run.model, config.model
        )
        self._step_outputs: list[Tensor] = []  # on the device, until metrics are read
        self._result_written_at = 0.0
        self._check_folder: Callable[[], None] = lambda: None

    def train(self) -> RunResult:
        """Train to the last step, and keep result.json true however that ends."""
        watch = (
            watching_folder(self.run.folder) if self.is_first_rank else nullcontext(lambda: None)
        )
        with watch as self._check_folder:
            return self._train()

    def _train(self) -> RunResult:
        result = self.run.result
        try:
            self._write_result()
            # Signals are deferred before on_start, so a run that has announced itself always saves.
            with deferring_signals() as request:
                self.listeners.notify("on_start")
                with restoring_generators(self.run.ops.device):
                    self._take_steps(request)
                    self._sample()
            result.status = "finished"
            self._write_result()
        except BaseException as error:
            result.status = failure_status(error)
            # A full disk must not hide the error that it caused.
            with suppress(OSError, FolderLost):
                self._write_result()
            raise
        finally:
            self.profiler.finish()
            self.listeners.notify("on_end")
        return result

    def _take_steps(self, request: StopRequest) -> None:
        run, trainer = self.run, self.run.config.trainer
        reset_peak_memory(run.ops.device)
        seed_step(run.config.seed, run.step, self.world.rank, run.ops.device)
        if run.step == 0 and run.config.init_from:  # this is the loss that training has to beat
            self._validate()
        self.meter.restart(run.step)
        for step in range(run.step + 1, trainer.steps + 1):
            batch = self.batches.train(step)
            if self.auditor.is_due(step):
                self._audit(step, batch)
            self.profiler.before(step)
            self._step_outputs.append(self.train_step(step, batch))

            signal, last = self.world.largest(request.signal), step == trainer.steps
            should_log = last or _is_due(step, trainer.log_every)
            should_validate = last or _is_due(step, trainer.eval_every)
            should_save = last or _is_due(step, trainer.checkpoint_every) or bool(signal)
            warmed_up = step == self.meter.warm_step
            audit_is_next = self.auditor.is_due(step + 1)
            if not (should_log or should_validate or should_save or warmed_up or audit_is_next):
                continue  # nothing needs a result yet, so the CPU may run ahead of the GPU

            metrics = self._read_metrics()
            self._check_folder()
            if "train/grad_norm" not in metrics:  # the gradients overflowed in fp16
                self._refuse_persistent_overflow(batch, last=last)
            self.train_step.expect_changed_weights()  # a listener may change them
            if should_log:
                self.listeners.notify("on_step", metrics)
            if warmed_up:
                self.profiler.finish()
            if should_validate:
                self._validate()
            if should_save:
                self._save("step")
            result_is_stale = time.monotonic() > self._result_written_at + RESULT_SECONDS
            if should_validate or should_save or result_is_stale:
                self._write_result()
            if should_validate or should_save or warmed_up:
                self.meter.restart(step)  # that time doesn't count as training
            if signal and not last:
                advice = f"Go on with {as_typed('resume', run.folder)}"
                raise Interrupted(f"Interrupted, and saved step {step}. {advice}", signal)
        # A run that was resumed with no step left may not have been validated yet.
        if None in (run.result.val_loss, run.result.best_val_loss):
            self._validate()

    def _audit(self, step: int, batch: Batch) -> None:
        audit = self.auditor(step, batch)
        self.listeners.notify("on_audit", step, audit.ratios)
        self.train_step.expect_changed_weights()
        if audit.failure:
            raise RunFailed(audit.failure)
        self.meter.restart(step - 1)  # that time doesn't count as training

    def _refuse_persistent_overflow(self, batch: Batch, *, last: bool) -> None:
        """fp16 has just skipped a step. Fail if even the lowest loss scale overflows."""
        persists = float(self.train_step.scaler.scale) < LEAST_LOSS_SCALE
        if last and not persists:  # no steps are left to lower the scale, so try the lowest now
            norm = self.train_step.rehearse(self.run.step, batch, LEAST_LOSS_SCALE)
            persists = bool(self.world.largest(int(not norm.isfinite())))
        if persists:
            raise self._diverged(
                f"The gradients are not finite at step {self.run.step}, even with a loss scale "
                f"of {LEAST_LOSS_SCALE}, so fp16 can only skip its steps"
            )

    def _read_metrics(self) -> dict[str, float]:
        """Wait for the device, check each step since the last time, and measure the latest."""
        run, result = self.run, self.run.result
        readings = torch.stack([x[:2] for x in self._step_outputs]).tolist()
        extras = dict(
            zip(self.train_step.extra_tags, self._step_outputs[-1][2:].tolist(), strict=True)
        )
        self._step_outputs.clear()
        for loss, norm in readings:
            if not math.isfinite(loss):
                raise self._diverged(f"The loss is not finite ({loss}) at step {run.step + 1}")
            if not math.isfinite(norm) and not self.train_step.scaler.enabled:
                raise self._diverged(f"The gradients are not finite at step {run.step + 1}")
            result.steps, result.train_loss = result.steps + 1, loss
        result.tokens_seen = run.step * self.meter.tokens_per_step
        self.meter.lap(run.step)
        result.tokens_per_second = self.meter.steady
        result.cuda_graphs = self.train_step.uses_graphs
        result.peak_memory_bytes = used = self.world.largest(peak_memory(run.ops.device))
        metrics = {
            "train/loss": loss,
            "train/lr": self.train_step.optimizer.rate,
            "train/tokens_seen": result.tokens_seen,
            "perf/tokens_per_second": self.meter.latest,
            "perf/peak_memory_gib": used / 2**30,
            **extras,
        }
        if math.isfinite(norm):  # fp16 skips a step that overflows, and lowers its scale
            metrics["train/grad_norm"] = norm
        if self.train_step.scaler.enabled:
            metrics["train/loss_scale"] = float(self.train_step.scaler.scale)
        result.utilisation = (
            self.peak_tokens_per_second and self.meter.steady / self.peak_tokens_per_second
        )
        if self.peak_tokens_per_second:
            metrics["perf/utilisation"] = self.meter.latest / self.peak_tokens_per_second
        return metrics

    def _validate(self) -> None:
        run, result = self.run, self.run.result
        corpus = self.batches.corpus
        tokens = max(1, run.config.trainer.eval_tokens // len(corpus.val))
        scores = {one.name: self.scorer(self.batches.validation(tokens, one)) for one in corpus.val}
        losses = {name: score.loss for name, score in scores.items()}
        loss = corpus.mean_loss(list(losses.values()))
        if not math.isfinite(loss):
            raise self._diverged(f"The validation loss is not finite ({loss}) at step {run.step}")
        is_best = result.best_val_loss is None or loss < result.best_val_loss
        result.val_loss, result.source_val_losses = loss, losses if len(losses) > 1 else {}
        bits = [x for score in scores.values() if (x := score.bits_per_byte) is not None]
        result.val_bits_per_byte = corpus.mean_loss(bits) if len(bits) == len(scores) else None
        result.best_val_loss = loss if is_best else result.best_val_loss
        self.listeners.notify("on_validation", loss)
        if is_best:
            self._save("best")

    def _save(self, kind: str) -> None:
        tensors = {WEIGHTS: self._gathered(self.run.model.state_dict())}
        if kind == "step":
            tensors[OPTIMIZER] = self._gathered(self.train_step.state())
        if self.is_first_rank:
            self._check_folder()
            folder = save_checkpoint(self.run, kind, self.batches.corpus.fingerprint, tensors)
            self.listeners.notify("on_checkpoint", folder)

    def _sample(self) -> None:
        if not self.run.config.trainer.sample_tokens:
            return
        weights = self._gathered(self.run.model.state_dict())
        if self.is_first_rank:
            try:
                text = sample_text(self.run, weights, self.registry)
            except Exception as error:  # the training is done and saved, whatever this does
                log.warning("No sample could be generated: %s", explain(error))
            else:
                self.listeners.notify("on_sample", text)

    def _gathered(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Whole copies on the CPU, for the first rank. The others send shards and get nothing."""
        wholes = ((name, whole(x)) for name, x in tensors.items())
        return {name: x.cpu().contiguous() for name, x in wholes if self.is_first_rank}

    def _write_result(self) -> None:
        if self.is_first_rank:
            self._check_folder()
            write_json(self.run.folder / RESULT, asdict(self.run.result))
        self._result_written_at = time.monotonic()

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
