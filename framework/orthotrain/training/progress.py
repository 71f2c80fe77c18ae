"""What a run prints as it goes."""

import logging
import math
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from datetime import timedelta

from orthotrain.runs.run import Run
from orthotrain.system.logs import UNPRINTED
from orthotrain.system.terminal import printable, showing_progress
from orthotrain.training.listeners import Listener

log = logging.getLogger(__name__)


class Progress(Listener):
    """Shows a run as it goes: a bar on a terminal, and plain lines anywhere else."""

    def __init__(self) -> None:
        self._shown = ExitStack()
        self._bar: Callable[[str, int, int], None] | None = None

    def on_start(self, run: Run) -> None:
        result, trainer = run.result, run.config.trainer
        total = sum(p.numel() for p in run.model.parameters())
        trained = sum(p.numel() for p in run.model.parameters() if p.requires_grad)
        parameters = f"{trained:,}" + f" of {total:,}" * (trained < total)
        place = f"{result.device} ({result.precision})"
        if result.processes > 1:
            place += f" with {result.processes} {trainer.strategy} processes"
        log.info("Training %s parameters on %s, into %s", parameters, place, run.folder)
        log.info("%s", " ".join(f"ops.{op}={name}" for op, name in result.ops.items()))
        versions = ", ".join(f"{name} {version}" for name, version in result.versions.items())
        commit = f"{result.git_commit}{', with changes' * bool(result.git_dirty)}"
        log.info("Versions: %s. Git commit: %s", versions, commit, extra=UNPRINTED)
        if run.ops.device.type == "cuda":
            log.info("CUDA graphs are %s.", "on" if result.cuda_graphs else "off")
        if result.own_masks:
            log.info("Dropout masks are an implementation's own, so exact resume is off.")
        if sys.stdout.isatty() and sys.stderr.isatty():
            self._bar = self._shown.enter_context(showing_progress(math.inf))
            self._bar("warming up", run.step, trainer.steps)

    def on_step(self, run: Run, metrics: Mapping[str, float]) -> None:
        trainer, speed = run.config.trainer, metrics["perf/tokens_per_second"]
        tokens = (trainer.steps - run.step) * trainer.batch_size * run.config.model.sequence_length
        left = timedelta(seconds=round(tokens / (run.result.tokens_per_second or speed)))
        line = f"step {run.step}/{trainer.steps}  loss {metrics['train/loss']:.4f}"
        line += f"  {speed:,.0f} tokens/s"
        log.info("%s  %s left", line, left, extra=UNPRINTED if self._bar else None)
        if self._bar:
            self._bar(line, run.step, trainer.steps)

    def on_audit(self, run: Run, step: int, ratios: Mapping[str, float]) -> None:
        shares = ", ".join(f"{op} {ratio:.2f}" for op, ratio in ratios.items())
        found = f"error over bound: {shares}" if ratios else "no call could be checked"
        log.info("step %d/%d  audit, %s", step, run.config.trainer.steps, found)

    def on_validation(self, run: Run, loss: float) -> None:
        line = f"step {run.step}/{run.config.trainer.steps}  validation loss {loss:.4f}"
        bits = run.result.val_bits_per_byte
        log.info("%s", line if bits is None else f"{line}  {bits:.4f} bits per byte")
        for name, own in run.result.source_val_losses.items():
            log.info("  %.4f on %s", own, printable(name))

    def on_sample(self, run: Run, text: str) -> None:
        self._shown.close()
        log.info("Sample:\n%s\n", printable(text))

    def on_end(self, run: Run) -> None:
        self._shown.close()
        result = run.result
        if result.status == "stopped":
            log.info("Stopped at step %d, in %s: %s", result.steps, run.folder, result.error)
        elif result.status == "paused":
            log.info("Paused at step %d, in %s", result.steps, run.folder)
        elif result.status == "finished":
            log.info(
                "Finished %d steps: validation loss %.4f (best %.4f), %s tokens/s, %s MiB%s, in %s",
                *(result.steps, result.val_loss, result.best_val_loss),
                f"{result.tokens_per_second or 0:,.0f}",
                f"{(result.peak_memory_bytes or 0) / 2**20:,.0f}",
                " (both shared with other jobs)" * result.shared,
                run.folder,
            )
