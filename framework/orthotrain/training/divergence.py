"""Tells weights that training has ruined from sound ones, so that they never replace those."""

import math

from orthotrain.optim.gradients import LEAST_LOSS_SCALE
from orthotrain.training.dry_runs import leaving_no_trace
from orthotrain.training.evaluation import score
from orthotrain.training.metrics import Metrics, divergence_error
from orthotrain.training.session import Session

PATIENCE = 200  # the steps that a run gets to recover from a spike


class Divergence:
    """Weights are unsound if they do far worse on the run's first batch than the first weights did.

    Using that one batch again means that a hard batch is never taken for a spike.
    """

    def __init__(self, session: Session) -> None:
        self.session, self.run = session, session.run
        self._unsound_since: int | None = None

    def check(self, metrics: Metrics, *, closely: bool, ends: bool) -> bool:
        """Whether the weights are sound. If not, fail a run that `ends` or hasn't recovered.

        They are tried if the step's own loss is suspect, or `closely` before they are kept.
        """
        step, limit = self.run.step, self._limit()
        if "train/grad_norm" not in metrics:
            self._refuse_persistent_overflow(ends=ends)
        is_suspect = self._unsound_since is not None or metrics["train/loss"] > limit
        if not (closely or is_suspect) or (loss := self._loss_on_first_batch()) <= limit:
            self._unsound_since = None
            return True
        self._unsound_since = self._unsound_since or step
        if ends or not math.isfinite(loss) or step >= self._unsound_since + PATIENCE:
            above = f"{loss:.4g}, past trainer.max_loss={limit:.4g}"
            is_now = above if math.isfinite(loss) else f"not finite ({loss})"
            what = f"After step {step}, the loss on the first batch is {is_now}"
            raise divergence_error(self.run, what)
        return False

    def _limit(self) -> float:
        config, first = self.run.config, self.run.result.first_loss
        if config.trainer.max_loss is not None:
            return config.trainer.max_loss
        if not self.session.objective.is_likelihood:  # its scale is unknown, and may start at 0
            return math.inf if first is None else first + 10 * max(abs(first), 1)
        guessing = math.log(config.model.vocab_size or 1)
        first = guessing if first is None else first
        return min(2 * first + 1, 1.25 * max(first, guessing))

    def _loss_on_first_batch(self) -> float:
        session = self.session
        with leaving_no_trace(self.run.model, session.device, session.objective):
            found = score(session.backprop, [session.batch(1)], session.device)
        return found.nats / (found.tokens or 1)

    def _refuse_persistent_overflow(self, *, ends: bool) -> None:
        """fp16 has just skipped a step. Fail if even the lowest loss scale overflows."""
        session, step = self.session, self.run.step
        persists = float(session.train_step.scaler.scale) < LEAST_LOSS_SCALE
        if ends and not persists:  # no steps are left to lower the scale, so try the lowest now
            norm = session.train_step.rehearse(step, session.batch(step), LEAST_LOSS_SCALE)
            persists = bool(session.world.largest(int(not norm.isfinite())))
        if persists:
            raise divergence_error(
                self.run,
                f"The gradients are not finite at step {step}, even with a loss scale of "
                f"{LEAST_LOSS_SCALE}. fp16 can only skip its steps",
            )
