"""Compares a user's model under some switches with its oracle, with the model's dropout on."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from orthotrain import Config, Declined, GateConfig, Measure, UsageError
from orthotrain.gates import (
    NEUTRAL,
    Cache,
    Check,
    Comparison,
    Context,
    Draw,
    Mismatch,
    Note,
    Settings,
    add_noise,
    all_hold,
    describe,
    includes,
    one_line,
    seed_generators,
    size_of,
)
from orthotrain_modules.batches import Rows, Samples, Sampling, are_equal
from orthotrain_modules.copies import Ask, Blueprint, Pass, Refused, SwitchedModel, hosting
from orthotrain_modules.draws import PassReader, are_same, drop_rates, refuse_other_masks
from orthotrain_modules.rounding import RoundingOracle
from orthotrain_modules.samples import MOST_PARTS, Verdict, against_samples
from orthotrain_modules.subjects import Subject, Switch, copy_of
from orthotrain_modules.switches import (
    AUTOCAST,
    BATCH_AS_GIVEN,
    CHECKPOINT,
    COMPILE,
    COMPILED,
    DDP,
    FSDP,
    IN_RANKS,
    forget_compiled,
    in_micro_batches,
    under_ddp,
)
from orthotrain_modules.traces import Tracer, first_departure
from orthotrain_modules.weaker_check import (
    SEEDS,
    check_differences,
    compare_spreads,
    holding_detached,
    sample_outputs,
)

CACHED_BYTES = 1 << 29  # the most that the cached oracles' gradients may take
# Two passes count as equal if their gradients differ by less than this share. A different order of
# summation gives far less, and different dropout masks give far more.
REPEATS_WITHIN = 1e-3
WEAKER_CHECK = Note(
    "A weaker check was used where the model's random draws couldn't be read, as inside a compiled "
    "graph: each gradient was compared with finite differences of the loss under a fixed seed, and "
    "the outputs were compared over many seeds."
)
DRAWING_COLLATOR = "collate draws random numbers, so a part isn't what it is in the whole batch"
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


@dataclass(frozen=True)
class Conditions:
    """The weights and the batch that a combination is tried on."""

    noisy: bool = False
    batch: str = ""  # a key of the subject's `more_batches`, or "" for its own batch
    training: bool = True

    def __str__(self) -> str:
        words = "noisy weights" * self.noisy, self.batch, "eval mode" * (not self.training)
        return ", ".join(filter(None, words))

    def label(self, measures: Iterable[Measure]) -> list[Measure]:
        """Name them in each failing measure. The model and batch as given need no name."""
        label = f" ({self})" if str(self) else ""
        return [x if x.holds else dataclasses.replace(x, what=x.what + label) for x in measures]


class ModuleContext(Context):
    widens = True  # whether the reference has 16-bit weights and inputs in fp32

    def __init__(
        self,
        subject: Subject,
        gate: GateConfig,
        seed: int,
        switches: Sequence[Switch] = (),
        user_switches: Sequence[str] = (),  # the names of those that the user wrote
    ) -> None:
        weights = list(subject.model.parameters())
        super().__init__(gate, weights[0].device)
        self.subject, self.switches, self.user_switches = subject, switches, user_switches
        self.seed = Config(seed=seed).seed  # which refuses a bad one
        self.cache = Cache(size=max(2, CACHED_BYTES // (4 * sum(x.numel() for x in weights))))

    def sound_oracle(self) -> RoundingOracle:
        """The oracle as given. Raises `UsageError` if nothing could be compared with it."""
        try:
            oracle = self.oracle(Conditions())
            again = oracle.run()[0].gradients
        except Refused as error:
            raise UsageError(f"With no switch on, the loss can't be computed: {error}") from error
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"With no switch on, backward raised {one_line(error)}") from error
        if not oracle.is_finite:
            raise UsageError("With no switch on, the loss or a gradient is not finite.")
        if not oracle.has_gradient:
            raise UsageError(
                "With no switch on, every gradient is zero, so nothing can be checked."
            )
        change = sum(size_of(x - again[name]) for name, x in oracle.truth.gradients.items())
        if change > max(REPEATS_WITHIN, oracle.reader.epsilon) * sum(map(size_of, again.values())):
            raise UsageError(
                "The model gives different gradients each time under one seed, so no two passes "
                "can be compared.\nHave it draw from the generators of PyTorch, NumPy or Python, "
                "and keep no state outside the model."
            )
        return oracle

    def switches_in(self, settings: Settings) -> list[Switch]:
        """The switches in `settings`, in the order in which to apply them.

        Checkpoints wrap the blocks that other switches have patched, and DDP wraps everything.
        """
        chosen = [switch for switch in self.switches if includes(settings, switch.setting)]
        chosen.sort(key=lambda x: [x.name == one for one in (DDP, COMPILE, FSDP, CHECKPOINT)])
        if settings.get(CHECKPOINT) == "reentrant" and chosen[-1].name == DDP:
            # DDP's search for unused weights would miss those inside a reentrant checkpoint.
            step = partial(under_ddp, find_unused=False)
            chosen[-1] = dataclasses.replace(chosen[-1], step=step)
        return chosen

    def conditions_for(self, settings: Settings) -> Iterator[Conditions]:
        """All conditions for one switch, and the cheap ones for several.

        Those are left out in which the noise that we add to the weights breaks the model.
        """
        thorough = len(settings) < 2 or self.level == "full"
        is_alone = len(self.subject.samples or ()) == 1  # it has nothing to be batched with
        batches = "", *(self.subject.more_batches if thorough or is_alone else ())
        is_slow = AUTOCAST in settings and self.device.type == "cpu"  # often 20 times fp32's time
        skips_noise = is_slow and not (thorough or self.oracle(Conditions()).hides_a_branch)
        weights = (False,) if skips_noise else (False, True)
        for conditions in (Conditions(noisy, batch) for batch in batches for noisy in weights):
            try:
                usable = self.oracle(conditions).is_finite
            except Refused:
                usable = False
            if usable or not conditions.noisy:
                yield conditions

    def blueprint(self, conditions: Conditions, switches: Sequence[Switch] = ()) -> Blueprint:
        subject = self.subject
        splits = any(x.splits for x in switches) and not conditions.batch
        return Blueprint(
            self._noisy_model if conditions.noisy else subject.model,
            subject.more_batches[conditions.batch] if conditions.batch else subject.batch,
            subject.loss or _own_loss,
            self.seed,
            self.device,
            switches,
            given=subject.model,
            sampling=self.sampling if splits else Rows(),
            buffers=not any(x.step for x in switches),  # more passes rightly move them more
            outputs=subject.compare_outputs and not any(x.rearranges for x in switches),
            training=conditions.training,
        )

    def oracle(
        self,
        conditions: Conditions,
        switches: Sequence[Switch] = (),
        *,
        neutral: bool = False,
        traced: bool = False,
    ) -> RoundingOracle:
        """The oracle for some conditions, with its samples arranged by `switches`.

        With `neutral`, its random draws are replaced by constants.
        """
        plain = self.blueprint(conditions, switches)
        blueprint = dataclasses.replace(plain, widened=self.widens, traced=traced)
        key = conditions, neutral, traced, *((str(x), bool(x.model or x.context)) for x in switches)
        return self.cache.get(key, lambda: RoundingOracle(blueprint, NEUTRAL if neutral else None))

    @cached_property
    def batch_verdict(self) -> Verdict:
        """How the batch compares with its samples alone."""
        given = self._given_sampling
        if not self.collates_alike:
            return Verdict(given, [], DRAWING_COLLATOR)
        plain = dataclasses.replace(self.blueprint(Conditions()), widened=True, outputs=False)
        return against_samples(plain, given)

    @cached_property
    def collates_alike(self) -> bool:
        """Whether the subject's `collate`, if it has one, draws no random numbers."""
        if isinstance(given := self._given_sampling, Rows):
            return True
        batches = []
        for seed in range(2):
            seed_generators(seed, self.device)
            batches.append(given.batch())
        return are_equal(*batches)

    @property
    def _given_sampling(self) -> Sampling:
        samples, collate = self.subject.samples, self.subject.collate
        return Samples(samples, collate) if samples and collate else Rows()

    @cached_property
    def sampling(self) -> Sampling:
        """How switches split the batch. If it fails, they don't mend it by collating it anew."""
        sampling, batch = self.batch_verdict.sampling, self.subject.batch
        is_sound = all_hold(self.batch_verdict.measures)
        return sampling if is_sound or are_equal(sampling.of(batch).batch(), batch) else Rows()

    @cached_property
    def _noisy_model(self) -> nn.Module:
        model = copy_of(self.subject.model)
        add_noise(model, self.seed)
        return model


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


@dataclass(frozen=True)
class BackwardMatchesForward(Check):
    """Checks the reference itself, if part of its backward is written by hand."""

    layer = "invariants"

    @property
    def label(self) -> str:
        return "backward-matches-forward"

    def measure(self, context: ModuleContext) -> Iterator[Measure]:
        oracle = context.oracle(Conditions())
        blueprint = dataclasses.replace(
            oracle.blueprint, loss=holding_detached(oracle.blueprint.loss)
        )
        measures = check_differences(SwitchedModel(blueprint), oracle.target(oracle.truth, pairs=1))
        if not measures:
            raise Declined("the loss is too rough for its slope to be measured")
        yield from measures


@dataclass(frozen=True)
class BatchEqualsSamples(Check):
    """Checks the batch as it is given against its samples alone."""

    layer = "invariants"

    @property
    def label(self) -> str:
        return "batch-equals-its-samples"

    def measure(self, context: ModuleContext) -> Iterator[Measure | Note]:
        verdict = context.batch_verdict
        if not verdict.measures:
            raise Declined(verdict.refusal, setting=describe(BATCH_AS_GIVEN))
        if isinstance(rows := verdict.sampling, Rows) and rows.size > 1:
            yield Note(f"The loss reads rows in groups of {rows.size}, so each group is a sample.")
        yield from verdict.measures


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


def _own_loss(model: nn.Module, batch: Any) -> Tensor:
    loss = getattr(model(**batch), "loss", None)
    if loss is None:
        raise UsageError(
            "The model's output has no .loss.\nPut labels in the batch, or pass "
            "loss=lambda model, batch: ..."
        )
    found: Tensor = loss
    return found
