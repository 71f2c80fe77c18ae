"""Compares one combination with the reference on one trial, with the model's dropout on."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from orthotrain.errors import Declined
from orthotrain.gates.engine.bounds import Observation
from orthotrain.gates.engine.checks import Mismatch, Note
from orthotrain.gates.engine.settings import Settings
from orthotrain.gates.subjects.module.context import ModuleContext, Trial
from orthotrain.gates.subjects.module.differences import check_differences
from orthotrain.gates.subjects.module.draws import Draw, Reader
from orthotrain.gates.subjects.module.hosts import Host, hosting
from orthotrain.gates.subjects.module.matching import reference_under_its_draws
from orthotrain.gates.subjects.module.references import Reference
from orthotrain.gates.subjects.module.spreads import SEEDS, compare_spreads, sample_outputs
from orthotrain.gates.subjects.module.subject import Switch
from orthotrain.gates.subjects.module.switches import DDP, in_micro_batches
from orthotrain.gates.subjects.module.tracing import Tracer, first_departure
from orthotrain.gates.subjects.module.variants import Pass, Refused, Variant
from orthotrain.measures import Measure

WEAKER_CHECK = Note(
    "A weaker check was used where the model's random draws couldn't be read, as inside a compiled "
    "graph: each gradient was compared with finite differences of the loss under a fixed seed, and "
    "the outputs were compared over many seeds."
)
REDREW = Note("Backward drew random numbers that no forward pass had drawn.")


class Comparison:
    """Uses the most direct comparison that the model's random draws allow.

    docs/model-checks.md lists the comparisons in order, under "Dropout".
    """

    traces = False

    def __init__(
        self,
        context: ModuleContext,
        settings: Settings,
        trial: Trial,
        user_switches: Sequence[str] = (),
    ) -> None:
        """`user_switches` names the switches that the user wrote."""
        self.context, self.settings, self.trial = context, settings, trial
        self.user_switches = user_switches
        self.switches = context.switches_in(settings)
        self.failed_on: tuple[Observation, Observation] | None = None  # what it got and wanted
        self.conclusive = False  # whether any bound was tight enough to catch a fault

    def measures(self) -> Iterator[Measure | Note]:
        reference = self._reference()
        if not reference.is_finite:
            raise Declined("with no switch on, the loss or a gradient is not finite")
        arranging = [switch for switch in self.switches if switch.rearranges]
        recipe = self.context.recipe(self.trial, self.switches)
        recipe = dataclasses.replace(recipe, loss_scale=reference.loss_scale)
        with hosting(recipe, self.context) as host:
            got = self._observe(host)
            if recipe.outputs and not self.traces:
                yield from _lost_outputs(got, reference)
            if not reference.truth.drew:
                yield from self._judge(got, reference, rearranged=bool(arranging))
                return
            if arranging:
                # Masks can't be matched once the samples are split or moved. So the new arrangement
                # is first checked alone, under masks that keep everything. If it passes, it becomes
                # the reference for the other switches.
                arrangement, found = self._arrangement(arranging)
                yield from found
                if not _all_hold(found):
                    return
                if any(x.step and x.name in self.user_switches for x in arranging):
                    # The user's step may redraw its masks, and so would a reference made with it.
                    yield from self._against_differences(host, got, reference)
                reference = self._reference(arrangement)
            if self._drew_alike(got, reference, most_pairs=1):
                yield from self._judge(got, reference)
            elif replayed := reference_under_its_draws(host, got, reference):
                yield from self._judge(got, replayed)
            elif self._drew_alike(got, reference):
                yield from self._judge(got, reference)
            else:
                yield from self._without_its_draws(host, got, reference)

    def _reference(self, switches: Sequence[Switch] = (), neutral: bool = False) -> Reference:
        return self.context.reference(self.trial, switches, neutral=neutral, traces=self.traces)

    def _observe(self, host: Host) -> Pass:
        got: Pass = host(Variant.run)[0]
        return got

    def _judge(self, got: Pass, reference: Reference, *, rearranged: bool = False) -> list[Measure]:
        measures = reference.compare(got)
        if not _all_hold(measures):
            self.failed_on = got.observation, reference.truth.observation
        self.conclusive = reference.is_conclusive(measures)
        return self._labelled(measures)

    def _labelled(self, measures: list[Measure]) -> list[Measure]:
        """Add the trial's name to each failing measure. The model and batch as given need none."""
        label = f" ({self.trial})" if str(self.trial) else ""
        return [x if x.holds else dataclasses.replace(x, what=x.what + label) for x in measures]

    def _arrangement(self, arranging: list[Switch]) -> tuple[list[Switch], list[Measure]]:
        """Switches that only arrange the samples as `arranging` does, and their own measures.

        A switch's change to the model is left out, since the reference would otherwise share any
        fault in it. It is kept only if the switch's batch doesn't work without it.
        """
        whole = [Switch(DDP, step=in_micro_batches) if x.name == DDP else x for x in arranging]
        bare = [dataclasses.replace(x, model=None, context=None) for x in whole]
        if bare != whole:
            with suppress(Refused):
                if _all_hold(found := self._arrangement_alone(bare)):
                    return bare, found
            if any(switch.isolated for switch in whole):
                raise Declined(
                    "its batch needs its isolated patch, so its dropout masks can't be matched"
                )
        return whole, self._arrangement_alone(whole)

    def _arrangement_alone(self, arrangement: list[Switch]) -> list[Measure]:
        plain, arranged = (self._reference(x, neutral=True) for x in ((), arrangement))
        followed = all(x.replay and x.replay.complete for x in (plain, arranged))
        if not followed or plain.truth.drew_in_python:
            raise Declined(
                "the model draws more than masks and noise, so it can't be followed from one "
                "arrangement of the samples to another"
            )
        rates, should = (_drop_rates(x.reader.draws) for x in (arranged, plain))
        if rates != should and any(x.name in self.user_switches for x in arrangement):
            raise Mismatch(f"it drops with p in {rates}, where the reference has p in {should}")
        return self._judge(arranged.truth, plain, rearranged=True)

    def _drew_alike(self, got: Pass, reference: Reference, most_pairs: int | None = None) -> bool:
        """Whether the pass drew the reference's masks. Agreement within rounding proves it did."""
        same_end = got.generators == reference.truth.generators
        return same_end and not self.traces and _all_hold(reference.compare(got, most_pairs))

    def _without_its_draws(
        self, host: Host, got: Pass, reference: Reference
    ) -> Iterator[Measure | Note]:
        """Check backward against differences of the loss, and forward over many seeds."""
        yield WEAKER_CHECK
        yield from (slopes := self._against_differences(host, got, reference))
        self.conclusive = bool(slopes)
        if not _all_hold(slopes):
            return
        ours = host(partial(sample_outputs, first_seed=1))[0]
        theirs = sample_outputs(Variant(reference.recipe), first_seed=1 + SEEDS)
        rounding = reference.target(got, pairs=1).bounds
        yield from self._labelled(list(compare_spreads(ours, theirs, rounding)))
        if self.trial.training:
            trial = dataclasses.replace(self.trial, training=False)
            with suppress(Declined):
                if not self.context.reference(trial).truth.drew:
                    yield from Comparison(self.context, self.settings, trial).measures()

    def _against_differences(self, host: Host, got: Pass, reference: Reference) -> list[Measure]:
        check = partial(check_differences, guide=reference.target(got, pairs=1))
        measures: list[Measure] = host(check)[0]
        if not _all_hold(measures):
            # Leave out a gradient that the model stops on purpose. It fails in the reference too.
            excused = {x.what for x in check(Variant(reference.recipe)) if not x.holds}
            measures = [measure for measure in measures if measure.what not in excused]
        return self._labelled(measures)


class TracedComparison(Comparison):
    """The same comparison on every module's tensors. It yields only the first that is wrong."""

    traces = True

    def _observe(self, host: Host) -> Pass:
        def trace(variant: Variant) -> tuple[Pass, bool]:
            reader = Reader(variant.device)
            variant.run()  # this first pass finds fp16's loss scale
            return Tracer(variant).run(reader), reader.redrew

        answer: tuple[Pass, bool] = host(trace)[0]
        got, self._redrew = answer
        return got

    def measures(self) -> Iterator[Measure | Note]:
        yield from super().measures()
        if self._redrew:
            yield REDREW

    def _judge(self, got: Pass, reference: Reference, *, rearranged: bool = False) -> list[Measure]:
        target = reference.target(got, pairs=math.ceil(reference.imitation(got).pairs / 2))
        departure = first_departure(got, target, self.context.subject.model, rearranged=rearranged)
        return self._labelled([departure] if departure else [])

    def _without_its_draws(
        self, host: Host, got: Pass, reference: Reference
    ) -> Iterator[Measure | Note]:
        return iter(())


def _all_hold(measures: Sequence[Measure]) -> bool:
    return all(measure.holds for measure in measures)


def _lost_outputs(got: Pass, reference: Reference) -> Iterator[Note]:
    """Note an output that is missing. That isn't a fault, since a fused loss gives no logits."""
    if lost := [name for name in reference.truth.observation if name not in got.observation]:
        yield Note(f"With some switches on, the model gave no {lost[0]}, so that wasn't compared.")


def _drop_rates(draws: list[Draw]) -> list[float]:
    return sorted({round(1 - draw.keep, 2) for draw in draws if draw.keep is not None})
