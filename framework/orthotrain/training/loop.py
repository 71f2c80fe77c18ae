"""The training loop. Every rank runs it, and the first one writes and reports."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from orthotrain.batch import Batch
from orthotrain.config import as_typed
from orthotrain.errors import Interrupted, RunFailed
from orthotrain.runs.run import RunResult
from orthotrain.system.generators import restoring_generators
from orthotrain.system.signals import StopRequest, deferring_signals
from orthotrain.training.closing_sample import closing_sample
from orthotrain.training.divergence import Divergence
from orthotrain.training.listeners import Listener, Listeners
from orthotrain.training.metrics import Metrics
from orthotrain.training.progress import Progress
from orthotrain.training.session import Session
from orthotrain.training.speed import Speed


@dataclass
class Audit:
    ratios: dict[str, float]  # each audited op's worst error over its bound
    failure: str | None  # the report of a call that failed


class Auditing(Protocol):
    """What the loop needs of gates/audit.py, which is a layer above and so can't be imported."""

    def is_due(self, step: int) -> bool: ...

    def __call__(self, step: int, batch: Batch) -> Audit: ...


class Loop:
    """Takes a session's remaining steps, and validates, saves and tells the listeners."""

    def __init__(self, session: Session, auditor: Auditing, listeners: Sequence[Listener]) -> None:
        self.session, self.run, self.auditor = session, session.run, auditor
        self.listeners = Listeners(session, [Progress(), *listeners])
        self.speed, self.divergence = Speed(session.run, session.world), Divergence(session)
        self._saved_at = time.monotonic()

    def train(self) -> RunResult:
        run, result = self.run, self.run.result
        if run.step < run.config.trainer.steps:
            result.stopping = self.session.world.from_first(self.session.history.stopping)
        with restoring_generators(run.ops.device):
            try:
                # Signals are deferred first, so a run that has announced itself always saves.
                with self.session.record.attempt(), deferring_signals() as request:
                    self.listeners.notify("on_start")
                    if result.stopping is None:
                        self._take_steps(request)
                    else:
                        run.stop(result.stopping)
                    if run.step < run.config.trainer.steps and run.stop_reason is None:
                        result.status = "paused"
                        return result
                    if (text := closing_sample(self.session)) is not None:
                        self.listeners.notify_alone("on_sample", text)
                    is_done = run.step == run.config.trainer.steps
                    result.status = "finished" if is_done else "stopped"
                    result.error, result.stopping = None if is_done else run.stop_reason, None
                    return result
            finally:
                self.speed.finish()
                self.listeners.notify_alone("on_end")

    def _take_steps(self, request: StopRequest) -> None:
        session, run, trainer = self.session, self.run, self.run.config.trainer
        if run.step == 0 and run.config.init_from:  # this is the loss that training has to beat
            self._validate()
        self.speed.restart()
        first, last = run.step + 1, min(trainer.steps, trainer.pause_at or trainer.steps)
        for step in range(first, last + 1):
            if self.auditor.is_due(step):
                self._audit(step)
            self.speed.before(step)
            metrics = session.step()
            self.listeners.pass_on_logged()

            # The ranks agree on what any of them was asked, and on the time.
            signal, stops, is_overdue = session.world.largest_each(
                request.signal, run.stop_reason is not None, self._is_overdue()
            )
            ends = step == trainer.steps or bool(stops)
            is_overdue |= step == last  # a pause saves as the clock does, and displaces nothing
            logs = ends or _is_due(step, trainer.log_every)
            validates = ends or _is_due(step, trainer.eval_every)
            saves = ends or _is_due(step, trainer.checkpoint_every) or bool(signal)
            saves = saves or _is_due(step, trainer.keep_every)
            waits = self.speed.is_warm_at(step) or self.auditor.is_due(step + 1)
            if not (logs or validates or saves or is_overdue or waits):
                continue  # nothing needs a result yet, so the CPU may run ahead of the GPU

            self._report(metrics, to_listeners=logs)
            ends = ends or run.stop_reason is not None  # a listener may have asked just now
            keeps = validates or saves or is_overdue or ends
            is_sound = self.divergence.check(metrics, closely=bool(keeps), ends=ends)
            if validates or ends:
                self._validate(may_be_best=is_sound)
            ends = ends or run.stop_reason is not None
            if run.stop_reason is not None:  # a kill after the checkpoint must not undo the stop
                run.result.stopping = run.stop_reason if step < trainer.steps else None
                session.record.write_result()
            if is_sound and (saves or ends or is_overdue):
                self._save("step" if saves or ends else "recent")
            session.record.write_result(may_wait=not keeps)
            if keeps:
                self.speed.restart()  # that time doesn't count as training
            if ends:
                self.divergence.check(metrics, closely=not is_sound, ends=True)
                return
            if signal:
                done = f"saved step {step}" if is_sound else "kept the checkpoint before the spike"
                advice = f"Go on with {as_typed('resume', run.folder)}"
                raise Interrupted(f"Interrupted, and {done}. {advice}", signal)
        if run.step < trainer.steps:  # a pause, which leaves the best as an unbroken run has it
            if last < first or not _is_due(last, trainer.eval_every):
                self._validate(may_be_best=False)
        # The run was resumed with no step left, and may not have been validated yet.
        elif None in (run.result.val_loss, run.result.best_val_loss):
            self._validate()

    def _is_overdue(self) -> bool:
        """Whether a kill now would cost more than `trainer.checkpoint_minutes`."""
        trainer = self.run.config.trainer
        minutes = trainer.checkpoint_minutes if trainer.checkpoint_every else 0
        return 0 < 60 * minutes < time.monotonic() - self._saved_at

    def _audit(self, step: int) -> None:
        audit = self.auditor(step, self.session.batch(step))
        self.listeners.notify("on_audit", step, audit.ratios)
        if audit.failure:
            raise RunFailed(audit.failure)
        self.speed.restart()

    def _report(self, metrics: Metrics, *, to_listeners: bool) -> None:
        figures = dict(metrics)  # this waits for the device
        figures |= self.speed.lap()
        self.session.record.check_folder()
        if to_listeners:
            self.listeners.notify("on_step", figures)

    def _validate(self, *, may_be_best: bool = True) -> None:
        result, loss = self.run.result, self.session.validate()
        is_best = may_be_best and (result.best_val_loss is None or loss < result.best_val_loss)
        result.best_val_loss = loss if is_best else result.best_val_loss
        self.listeners.notify("on_validation", loss)
        if is_best:
            self._save("best")

    def _save(self, kind: str) -> None:
        self.session.record.check_folder()
        folder = self.session.checkpoint(kind)
        self._saved_at = self._saved_at if kind == "best" else time.monotonic()
        self.listeners.notify("on_checkpoint", folder)


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
