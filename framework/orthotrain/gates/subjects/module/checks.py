"""The checks on a user's model."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from orthotrain.errors import Declined
from orthotrain.gates.engine.checks import Abort, Check, Mismatch, Note, save_failure
from orthotrain.gates.engine.settings import Settings, describe, without
from orthotrain.gates.subjects.module.comparing import Comparison, TracedComparison
from orthotrain.gates.subjects.module.compiling import forget_compiled
from orthotrain.gates.subjects.module.context import ModuleContext, Trial
from orthotrain.gates.subjects.module.differences import check_differences, holding_detached
from orthotrain.gates.subjects.module.hosts import hosting
from orthotrain.gates.subjects.module.switches import AUTOCAST
from orthotrain.gates.subjects.module.variants import Refused, Variant
from orthotrain.measures import Measure

TOO_SENSITIVE = "rounding leaves every gradient so uncertain here that a fault couldn't be seen"


@dataclass(frozen=True)
class Combination(Check):
    """Compares the model under some switches with the model under none."""

    layer = "orthogonality"
    user_switches: tuple[str, ...] = ()  # the names of the switches that the user wrote

    @property
    def precision(self) -> str:
        return str(self.settings.get(AUTOCAST, "fp32"))

    @property
    def topic(self) -> str:
        count = len(self.settings)
        return describe(self.settings) if count < 2 else f"combinations in {self.precision}"

    def measure(self, context: ModuleContext) -> list[Measure | Note]:
        if not self.settings.keys() & set(self.user_switches):
            return self._compare(context)
        reference = context.reference(Trial())
        reference.target(reference.truth, pairs=1)  # computed before a switch can corrupt it
        try:
            return self._compare(context)
        finally:
            if not reference.repeats():
                raise Abort(
                    f"The model's results have changed since {describe(self.settings)} was tried, "
                    "so a switch has left a change behind.\nUndo it in a context=, or give the "
                    "switch isolated=True."
                )

    def _compare(self, context: ModuleContext) -> list[Measure | Note]:
        forget_compiled()
        found: list[Measure | Note] = []
        conclusive = False
        for trial in _usable_trials(context, self.settings):
            comparison = Comparison(context, self.settings, trial, self.user_switches)
            try:
                new = list(comparison.measures())
            except Declined as refusal:
                # If PyTorch refuses a built-in switch, the check is skipped. If the model runs
                # until the user's switch is added, that switch has failed.
                raised = isinstance(refusal, Refused)
                if raised and self._runs_without_user_switches(context, trial):
                    raise Mismatch(str(refusal).removeprefix("it ")) from refusal
                if not found:
                    raise
                found.append(Note(f"{describe(self.settings)} wasn't tried on {trial}: {refusal}."))
                continue
            if not all(isinstance(one, Note) or one.holds for one in new):
                if comparison.failed_on:
                    got, want = comparison.failed_on
                    save_failure(context, self, got=got, want=want)
                return new
            found, conclusive = found + new, conclusive or comparison.conclusive
        if not conclusive:
            raise Declined(TOO_SENSITIVE)
        return _closest(found)

    def _runs_without_user_switches(self, context: ModuleContext, trial: Trial) -> bool:
        others = without(self.settings, *self.user_switches)
        if others == self.settings:
            return False
        try:
            with hosting(context.recipe(trial, context.switches_in(others)), context) as host:
                host(partial(Variant.run, backward=False))
        except Declined:
            return False
        return True


@dataclass(frozen=True)
class FirstDeparture(Check):
    """Runs a failed combination again, to find the first module that goes wrong."""

    layer = "trace"

    def measure(self, context: ModuleContext) -> list[Measure | Note]:
        for trial in _usable_trials(context, self.settings):
            found = [*TracedComparison(context, self.settings, trial).measures()]
            if any(isinstance(one, Measure) for one in found):
                return found
        return []


@dataclass(frozen=True)
class BackwardMatchesForward(Check):
    """Checks the reference itself, if part of its backward is written by hand."""

    layer = "invariants"

    @property
    def label(self) -> str:
        return "backward-matches-forward"

    def measure(self, context: ModuleContext) -> Iterator[Measure]:
        reference = context.reference(Trial())
        recipe = dataclasses.replace(reference.recipe, loss=holding_detached(reference.recipe.loss))
        measures = check_differences(Variant(recipe), reference.target(reference.truth, pairs=1))
        if not measures:
            raise Declined("the loss is too rough for its slope to be measured")
        yield from measures


def _usable_trials(context: ModuleContext, settings: Settings) -> Iterator[Trial]:
    """The trials, without any in which the noise that we add to the weights breaks the model."""
    for trial in context.trials(settings):
        try:
            usable = context.reference(trial).is_finite
        except Refused:
            usable = False
        if usable or not trial.noisy:
            yield trial


def _closest(found: list[Measure | Note]) -> list[Measure | Note]:
    """The notes, and for each tensor the measure that came closest to its bound."""
    closest: dict[str, Measure] = {}
    for one in found:
        if isinstance(one, Measure) and one.ratio >= closest.get(one.what, one).ratio:
            closest[one.what] = one
    return [*closest.values(), *(one for one in found if isinstance(one, Note))]
