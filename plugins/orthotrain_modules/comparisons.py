"""Compares a user's model under some switches with its oracle, with the model's dropout on."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import torch

from orthotrain import Declined, Measure
from orthotrain.gates import (
    Comparison,
    Draw,
    Mismatch,
    Note,
    Settings,
    all_hold,
)
from orthotrain_modules.batches import Samples, are_equal
from orthotrain_modules.context import Conditions, ModuleContext
from orthotrain_modules.copies import Ask, Pass, Refused, SwitchedModel, hosting
from orthotrain_modules.draws import PassReader, are_same, drop_rates, refuse_other_masks
from orthotrain_modules.rounding import RoundingOracle
from orthotrain_modules.samples import MOST_PARTS
from orthotrain_modules.subjects import Switch
from orthotrain_modules.switches import (
    COMPILED,
    DDP,
    FSDP,
    IN_RANKS,
    forget_compiled,
    in_micro_batches,
)
from orthotrain_modules.traces import Tracer, first_departure
from orthotrain_modules.weaker_check import (
    SEEDS,
    check_differences,
    compare_spreads,
    sample_outputs,
)

WEAKER_CHECK = Note(
    "A weaker check was used where the model's random draws couldn't be read, as inside a compiled "
    "graph: each gradient was compared with finite differences of the loss under a fixed seed, and "
    "the outputs were compared over many seeds."
)
LOST_GENERATOR = Note(
    "The recomputed forward pass drew different random numbers from the first, so backward used "
    "different dropout masks. A checkpoint must restore the generator's state "
    "(preserve_rng_state=True), and it restores only PyTorch's global generators."
)
UNFOLLOWED = (
    "the model draws more than masks and noise, so it can't be followed from one arrangement of "
    "the samples to another"
)
RANKS_DIFFER = Note("The two ranks ended with different gradients.")
IN_EVAL_MODE = Note(
    "The model draws more than masks and noise, which can't be followed from one arrangement of "
    "the samples to another. So each switch that rearranges them was checked in eval mode."
)


class ModuleComparison(Comparison):
    """Uses the most direct comparison that the model's random draws allow.

    One that agrees with the oracle under the same seed drew the same masks. Otherwise its draws are
    read, and the oracle replays them. If they can't be read, it gets the weaker check.
    """

    traced = False

    def __init__(self, context: ModuleContext, settings: Settings, conditions: Conditions) -> None:
        super().__init__()
        self.context, self.settings, self.conditions = context, settings, conditions
        self.switches = context.switches_in(settings)
        self.measures += self._compare()

    def _compare(self) -> Iterator[Measure]:
        oracle = self._oracle()
        if not oracle.is_finite:
            raise Declined("with no switch on, the loss or a gradient is not finite")
        arranging = [switch for switch in self.switches if switch.rearranges]
        if arranging and oracle.truth.drew and not self._oracle(neutral=True).follows_draws:
            yield from self._in_eval_mode()
            return
        blueprint = self.context.blueprint(self.conditions, self.switches)
        blueprint = dataclasses.replace(blueprint, loss_scale=oracle.loss_scale)
        with hosting(blueprint, self.context) as ask:
            got = self._observe(ask)
            if blueprint.outputs and not self.traced:
                self.notes += _lost_outputs(got, oracle)
            if not oracle.truth.drew:
                yield from self._judge(got, oracle, rearranged=bool(arranging))
                return
            if arranging:
                # Masks can't be matched once the samples are split or moved. So the new arrangement
                # is first checked alone, under masks that keep everything. If it passes, it becomes
                # the reference for the other switches.
                arrangement, found = self._arrangement(arranging)
                yield from found
                if not all_hold(found):
                    return
                if any(x.step and self._is_the_users(x) for x in arranging):
                    # The user's step may redraw its masks, and so would a reference made with it.
                    yield from self._against_differences(ask, got, oracle)
                oracle = self._oracle(arrangement)
            if self._drew_alike(got, oracle, most_pairs=1):
                yield from self._judge(got, oracle)
            elif replayed := _oracle_under_its_draws(ask, got, oracle):
                yield from self._judge(got, replayed)
            elif self._drew_alike(got, oracle):
                yield from self._judge(got, oracle)
            else:
                yield from self._without_its_draws(ask, got, oracle)

    def _oracle(self, switches: Sequence[Switch] = (), neutral: bool = False) -> RoundingOracle:
        return self.context.oracle(self.conditions, switches, neutral=neutral, traced=self.traced)

    def _observe(self, ask: Ask) -> Pass:
        passes: list[Pass] = ask(SwitchedModel.run)
        if not are_equal(passes[0].gradients, passes[-1].gradients):
            self.notes.append(RANKS_DIFFER)
        return passes[0]

    def _in_eval_mode(self) -> list[Measure]:
        """Other switches are left out, since eval mode may turn them off, as checkpoints."""
        if not (self.conditions.training and all(x.rearranges for x in self.switches)):
            raise Declined(UNFOLLOWED)
        conditions = dataclasses.replace(self.conditions, training=False)
        other = type(self)(self.context, self.settings, conditions)
        self.notes += [IN_EVAL_MODE, *other.notes]
        self.conclusive, self.tensors = other.conclusive, other.tensors
        return other.measures

    def _judge(
        self, got: Pass, oracle: RoundingOracle, *, rearranged: bool = False
    ) -> list[Measure]:
        found = oracle.judge(got)
        self.conclusive, self.tensors = found.conclusive, found.tensors
        return self.conditions.label(found.measures)

    def _is_the_users(self, switch: Switch) -> bool:
        """Whether it gets the further checks of a switch that the user wrote. A trace has none."""
        return switch.name in self.context.user_switches and not self.traced

    def _arrangement(self, arranging: list[Switch]) -> tuple[list[Switch], list[Measure]]:
        """Switches that only arrange the samples as `arranging` does, and their own measures.

        A switch's change to the model is left out, since the reference would otherwise share any
        fault in it. It is kept only if the switch's batch doesn't work without it.
        """
        in_turn = Switch(DDP, step=in_micro_batches, splits=True)
        whole = [in_turn if x.name in IN_RANKS else x for x in arranging]
        bare = [dataclasses.replace(x, model=None, context=None) for x in whole]
        if bare != whole:
            with suppress(Refused):
                if all_hold(found := self._arrangement_alone(bare)):
                    return bare, found
            if any(switch.isolated for switch in whole):
                raise Declined(
                    "its batch needs its isolated patch, so its dropout masks can't be matched"
                )
        return whole, self._arrangement_alone(whole)

    def _arrangement_alone(self, arrangement: list[Switch]) -> list[Measure]:
        plain, arranged = (self._oracle(x, neutral=True) for x in ((), arrangement))
        if not arranged.follows_draws:
            raise Declined(UNFOLLOWED)
        rates, should = (drop_rates(x.reader.draws) for x in (arranged, plain))
        if rates != should and any(self._is_the_users(x) for x in arrangement):
            raise Mismatch(f"it drops with p in {rates}, where the reference has p in {should}")
        return self._judge(arranged.truth, plain, rearranged=True)

    def _drew_alike(self, got: Pass, oracle: RoundingOracle, most_pairs: int | None = None) -> bool:
        """Whether the pass drew the reference's masks. Agreement within rounding proves it did."""
        same_end = got.generators == oracle.truth.generators
        return same_end and not self.traced and all_hold(oracle.compare(got, most_pairs))

    def _without_its_draws(self, ask: Ask, got: Pass, oracle: RoundingOracle) -> Iterator[Measure]:
        """Check backward against differences of the loss, and forward over many seeds."""
        self.notes.append(WEAKER_CHECK)
        yield from (slopes := self._against_differences(ask, got, oracle))
        self.conclusive = bool(slopes)
        if not all_hold(slopes):
            return
        ours = ask(partial(sample_outputs, first_seed=1))[0]
        theirs = sample_outputs(SwitchedModel(oracle.blueprint), first_seed=1 + SEEDS)
        rounding = oracle.target(got, pairs=1).bounds
        yield from self.conditions.label(compare_spreads(ours, theirs, rounding))
        if self.conditions.training:
            conditions = dataclasses.replace(self.conditions, training=False)
            with suppress(Declined):
                if not self.context.oracle(conditions).truth.drew:
                    in_eval = ModuleComparison(self.context, self.settings, conditions)
                    self.notes += in_eval.notes
                    yield from in_eval.measures

    def _against_differences(self, ask: Ask, got: Pass, oracle: RoundingOracle) -> list[Measure]:
        if FSDP in self.settings:
            raise Declined("its draws can't be read, and sharded weights can't be moved one by one")
        check = partial(check_differences, guide=oracle.target(got, pairs=1))
        measures: list[Measure] = ask(check)[0]
        if not all_hold(measures):
            # Leave out a gradient that the model stops on purpose. It fails in the reference too.
            excused = {x.what for x in check(SwitchedModel(oracle.blueprint)) if not x.holds}
            measures = [measure for measure in measures if measure.what not in excused]
        return self.conditions.label(measures)


class TracedComparison(ModuleComparison):
    """The same comparison on every module's tensors. It keeps only the first that is wrong."""

    traced = True

    def _oracle(self, switches: Sequence[Switch] = (), neutral: bool = False) -> RoundingOracle:
        """Rearranged rows are compared with those of the samples alone, which have no padding."""
        rearranges = any(switch.rearranges for switch in self.switches)
        if rearranges and not switches and isinstance(self.context.sampling, Samples):
            switches = [
                Switch("alone", step=partial(in_micro_batches, parts=MOST_PARTS), splits=True)
            ]
        return super()._oracle(switches, neutral)

    def _observe(self, ask: Ask) -> Pass:
        def trace(switched: SwitchedModel) -> tuple[Pass, bool]:
            reader = PassReader(switched.device)
            switched.run()  # this first pass finds fp16's loss scale
            return Tracer(switched).run(reader), reader.redrew

        answer: tuple[Pass, bool] = ask(trace)[0]
        got, redrew = answer
        self.notes += [LOST_GENERATOR] * redrew
        return got

    def _judge(
        self, got: Pass, oracle: RoundingOracle, *, rearranged: bool = False
    ) -> list[Measure]:
        target = oracle.target(got, pairs=math.ceil(oracle.imitation(got).pairs / 2))
        departure = first_departure(got, target, self.context.subject.model, rearranged=rearranged)
        return self.conditions.label([departure] if departure else [])

    def _without_its_draws(self, ask: Ask, got: Pass, oracle: RoundingOracle) -> Iterator[Measure]:
        return iter(())


def _oracle_under_its_draws(ask: Ask, got: Pass, oracle: RoundingOracle) -> RoundingOracle | None:
    """The reference under the draws that the combination made, or None if they can't be matched.

    Raises `Mismatch` if the draws show that its dropout differs from the reference's.
    """
    draws = _read_draws(ask, got)
    if draws is None:
        return None
    own = oracle.reader.draws
    if are_same(draws, own):
        return oracle
    replaying = partial(RoundingOracle, oracle.blueprint, draws)
    replayed = replaying()
    replay = replayed.replay
    assert replay
    if not replay.complete:
        refuse_other_masks(draws, own)
        return None
    if replay.rates:
        drops, should_drop = (1 - keep for keep in replay.rates)
        raise Mismatch(f"it drops with p={drops:.4g} where the reference has p={should_drop:.4g}")
    if replay.ambiguous:
        options, loss = (replayed, replaying(other_way=True)), got.observation["loss"]
        return min(options, key=lambda one: float((one.truth.observation["loss"] - loss).abs()))
    return replayed


def _read_draws(ask: Ask, got: Pass) -> list[Draw] | None:
    """Read the draws in a second pass. Returns None unless that pass repeats the first."""
    if COMPILED in got.functions:
        return None if got.drew else []
    try:
        readings: list[tuple[Pass, list[Draw] | None]] = ask(_read)
    except Refused:
        return None
    again = readings[0][0]
    first, second = (one.observation["loss"] for one in (got, again))
    same_loss = torch.allclose(first, second, rtol=64 * got.epsilon, equal_nan=True)
    if again.generators != got.generators or not same_loss:
        ask(lambda _: forget_compiled())  # else torch.compile would go on skipping this code
        return None
    if any(draws is None for _, draws in readings):
        return None
    return [draw for _, draws in readings for draw in draws or ()]


def _read(switched: SwitchedModel) -> tuple[Pass, list[Draw] | None]:
    reader = PassReader(switched.device)
    seen = switched.run(reader)
    return seen, reader.draws if reader.saw_all(seen.generators) else None


def _lost_outputs(got: Pass, oracle: RoundingOracle) -> Iterator[Note]:
    """Note an output that is missing. That isn't a fault, since a fused loss gives no logits."""
    if lost := [name for name in oracle.truth.observation if name not in got.observation]:
        yield Note(f"With some switches on, the model gave no {lost[0]}, so that wasn't compared.")
