"""What the gates check on a user's model, and what they refuse to give a verdict on."""

import dataclasses
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.attention import sdpa_kernel

from orthotrain import CheckResult, Declined, GateConfig, GateReport, Measure, Registry, UsageError
from orthotrain.gates import (
    Abort,
    Check,
    Combination,
    Comparison,
    Departure,
    Finding,
    GateRequest,
    Mismatch,
    Note,
    Omitted,
    PassSuite,
    Perform,
    Settings,
    all_hold,
    default_registry,
    describe,
    gate_suite,
    includes,
    plain_state,
    rewrite_call,
    without,
)
from orthotrain_modules.batches import are_equal, sample_count
from orthotrain_modules.causes import EVIDENT, known_cause
from orthotrain_modules.comparisons import WEAKER_CHECK, ModuleComparison, TracedComparison
from orthotrain_modules.context import DRAWING_COLLATOR, Conditions, ModuleContext
from orthotrain_modules.copies import Refused, SwitchedModel, hosting
from orthotrain_modules.invariants import BackwardMatchesForward, BatchEqualsSamples
from orthotrain_modules.rounds import Rounds
from orthotrain_modules.subjects import Loss, Subject, Switch, adapted, moved
from orthotrain_modules.switches import (
    AUTOCAST,
    BATCH_AS_GIVEN,
    CHECKPOINT,
    COMPILE,
    COMPILED,
    FSDP,
    IN_RANKS,
    SDPA,
    Selection,
    forget_compiled,
)
from orthotrain_modules.traces import departure_of

AS_GIVEN = {"model": "as given"}  # the culprit when the model fails with no switch on
IN_EVAL = Note("The model is in eval mode, so it was gated with its dropout off.")
UNCOMPILED = Note(
    "The gates' copies of a module lose its .compile(), so it was gated uncompiled. To gate it "
    "compiled, name the switch compile."
)
NO_OTHER_LAYOUT = (
    "the batch differs from its samples, so no other layout of them can be compared with it"
)
ROWS_KEEP_PADDING = (
    "each row was taken for a sample, with any padding that it has. Pass samples= and collate= to "
    "check it"
)


@dataclass(frozen=True)
class ModuleCombination(Combination):
    """Compares the model under some switches with the model under none."""

    @property
    def precision(self) -> str:
        return str(self.settings.get(AUTOCAST, "fp32"))

    @property
    def topic(self) -> str:
        count = len(self.settings)
        return describe(self.settings) if count < 2 else f"combinations in {self.precision}"

    def measure(self, context: ModuleContext) -> list[Measure | Note]:
        if self.traced or not self.settings.keys() & set(context.user_switches):
            return super().measure(context)
        oracle = context.oracle(Conditions())
        oracle.target(oracle.truth, pairs=1)  # computed before a switch can corrupt it
        try:
            return super().measure(context)
        finally:
            if not oracle.repeats():
                raise Abort(
                    f"The model's results have changed since {describe(self.settings)} was tried, "
                    "so a switch has left a change behind.\nUndo it in a context=, or give the "
                    "switch isolated=True."
                )

    def comparisons(self, context: ModuleContext) -> Iterator[Comparison]:
        forget_compiled()
        compare = TracedComparison if self.traced else ModuleComparison
        for number, conditions in enumerate(context.conditions_for(self.settings)):
            try:
                yield compare(context, self.settings, conditions)
            except Declined as refusal:
                # If PyTorch refuses a built-in switch, the check is skipped. If the model runs
                # until the user's switch is added, that switch has failed.
                raised = isinstance(refusal, Refused)
                if raised and self._runs_without_user_switches(context, conditions):
                    raise Mismatch(str(refusal).removeprefix("it ")) from refusal
                if number == 0:
                    raise
                note = Note(f"{describe(self.settings)} wasn't tried on {conditions}: {refusal}.")
                yield Comparison(notes=[note])

    def _runs_without_user_switches(self, context: ModuleContext, conditions: Conditions) -> bool:
        others = without(self.settings, *context.user_switches)
        if others == self.settings:
            return False
        blueprint = context.blueprint(conditions, context.switches_in(others))
        try:
            with hosting(blueprint, context) as ask:
                ask(partial(SwitchedModel.run, backward=False))
        except Declined:
            return False
        return True


class ModuleSuite(PassSuite):
    context: ModuleContext
    plans_from_results = True

    def __init__(
        self,
        subject: Subject,
        gate: GateConfig,
        registry: Registry,
        *,
        seed: int,
        reproduce: Callable[[Settings], str],
    ) -> None:
        """`reproduce` writes this run's command or call, with some `gate` settings changed."""
        self.subject, self.reproduce = adapted(subject, gate, registry), reproduce
        self.selection = selection = Selection(self.subject, gate, registry)
        self.context = ModuleContext(
            self.subject, gate, seed, selection.switches, selection.user_switches
        )
        with plain_state(self.context.device):
            self.oracle = self.context.sound_oracle()
            selection.leave_out(_inapplicable(self.context, selection.built_in))
            layouts = {x.name for x in selection.switches if x.batch} - {*selection.user_switches}
            if layouts and not all_hold(self.context.batch_verdict.measures):
                selection.leave_out(
                    dict.fromkeys(sorted(layouts), NO_OTHER_LAYOUT), even_if_named=True
                )

        self.checks = []
        is_hand_written = self.oracle.truth.functions - {COMPILED} or self.oracle.reader.redrew
        self.invariants: list[Check] = [BatchEqualsSamples({})]
        if is_hand_written:
            self.invariants.append(BackwardMatchesForward({}))
        if gate.layer in (None, "invariants") and not selection.only_one:
            self.checks += self.invariants
        if selection.only_batch:
            self.checks.append(BatchEqualsSamples({}))
        elif gate.layer in (None, "orthogonality"):
            singles = [switch.setting for switch in selection.switches]
            self.checks += map(self._check, [selection.only] if selection.only_one else singles)
            self.checks += (Omitted({}, f"orthogonality/{x}", why) for x, why in selection.omitted)
        if not self.checks:
            raise UsageError(f"gate.layer={gate.layer} selects no check on this subject.")
        group = "pair" if gate.level == "brief" else "triple"
        self.method = f"each switch alone, then every {group} of those that pass"
        if selection.only_one:
            self.method = "the one that was named"

    @property
    def gated(self) -> str:
        return self.subject.name or type(self.subject.model).__name__

    def not_checked(self) -> dict[str, str]:
        selection, things = self.selection, dict(self.subject.not_checked)
        for check in (check for check in self.invariants if check not in self.checks):
            is_batch = isinstance(check, BatchEqualsSamples)
            things[describe(BATCH_AS_GIVEN if is_batch else AS_GIVEN)] = "it wasn't named"
        if BatchEqualsSamples({}) in self.checks and not self.subject.samples:
            things["padding"] = ROWS_KEEP_PADDING
        if self.context.gate.layer == "invariants":
            things |= {switch.name: "it wasn't named" for switch in selection.switches}
        elif self.oracle.truth.keeps_state:
            for switch in (switch for switch in selection.switches if switch.step):
                things[f"buffers under {switch.name}"] = "each pass rightly moves them"
        return things | selection.not_varied

    def further_checks(self, results: list[CheckResult], findings: list[Finding]) -> list[Check]:
        rounds = Rounds(self.context, results, findings)
        if self.selection.only_one or not rounds.tried:
            return []
        return [self._check(one) for one in rounds.next_round()]

    def blame(
        self,
        failure: CheckResult,
        results: list[CheckResult],
        perform: Perform,
    ) -> Finding:
        if isinstance(failure.check, BatchEqualsSamples):
            command = self.reproduce({"only": describe(BATCH_AS_GIVEN)})
            return Finding(dict(BATCH_AS_GIVEN), failure, command)
        # A reference whose backward draws other masks makes any switch look wrong.
        if isinstance(failure.check, BackwardMatchesForward) or self.oracle.reader.redrew:
            return Finding(dict(AS_GIVEN), failure, self.reproduce({"layer": "invariants"}))
        return super().blame(failure, results, perform)

    def simpler(self, settings: Settings) -> Iterator[Settings]:
        switches = self.context.switches_in(settings)
        for switch in sorted(switches, key=lambda x: not (x.slow or x.isolated)):
            yield without(settings, switch.name)

    def finding(self, failure: CheckResult) -> Finding:
        settings = failure.check.settings
        command = self.reproduce({"only": describe(settings) if settings else "none"})
        return Finding(settings or dict(AS_GIVEN), failure, command)

    def traceable(self, finding: Finding) -> Combination | None:
        example, check = finding.example, finding.example.check
        # Hooks would change what is compiled, and each rank sees only its own samples.
        opaque = check.settings.keys() & {COMPILE, *IN_RANKS} or WEAKER_CHECK in example.notes
        return check if example.worst and not opaque and isinstance(check, Combination) else None

    def departure(self, finding: Finding, failed: Measure) -> Departure:
        return departure_of(failed, self.subject.model)

    def diagnose(self, finding: Finding, perform: Perform) -> None:
        super().diagnose(finding, perform)
        own = self.subject.explain and self.subject.explain(finding.culprit)
        known = known_cause(finding, self.oracle)
        finding.cause = known if known in EVIDENT else own or known

    def advise(self, results: list[CheckResult], findings: list[Finding]) -> str:
        rounds = Rounds(self.context, results, findings)
        safe = rounds.largest
        unchecked = self.selection.only_one or (safe and safe not in rounds.passed)
        if unchecked or any(finding.culprit in (AS_GIVEN, BATCH_AS_GIVEN) for finding in findings):
            return ""
        if self.subject.advise:
            return self.subject.advise(safe, [finding.culprit for finding in findings])
        return f"The largest combination that passed: {describe(safe)}" if findings and safe else ""

    def notes(self) -> list[Note]:
        modules = list(self.subject.model.modules())
        holds = {
            IN_EVAL: not any(module.training for module in modules),
            UNCOMPILED: any(module._compiled_call_impl for module in modules),
        }
        return [note for note, applies in holds.items() if applies]

    def named(self) -> dict[str, Callable[[Settings], bool]]:
        """What must be checked: each of the user's switches, and one value of each named axis."""
        selection = self.selection
        named: dict[str, Callable[[Settings], bool]] = {}
        for switch in () if selection.only_one else selection.switches:
            if switch.name in selection.user_switches:
                named[str(switch)] = partial(includes, part=switch.setting)
            elif switch.name in selection.named:
                named[switch.name] = partial(_varies, switch.name)
        return named

    def _check(self, settings: Settings) -> ModuleCombination:
        ordered = {x.name: settings[x.name] for x in self.context.switches if x.name in settings}
        return ModuleCombination(ordered)


def _varies(name: str, settings: Settings) -> bool:
    return name in settings


def _inapplicable(context: ModuleContext, built_in: Collection[str]) -> dict[str, str]:
    """The built-in axes that would change nothing here, and so would pass without checking."""
    chosen = {switch.name for switch in context.switches} & {*built_in}
    reasons: dict[str, str] = {}
    splitting = {switch.name for switch in context.switches if switch.splits}
    if splitting and (why := _cannot_split(context)):
        reasons |= dict.fromkeys(sorted(splitting), why)
    if FSDP in chosen and context.device.type == "cuda":
        reasons[FSDP] = "its two ranks can't share a GPU. Gate the model on the CPU"
    if CHECKPOINT in chosen:
        with suppress(Exception):  # the switch's own check reports it
            on = context.switches_in({CHECKPOINT: "on"})
            plain, switched = (context.oracle(Conditions(), x).reader for x in ((), on))
            if switched.operators == plain.operators:
                reasons[CHECKPOINT] = (
                    "nothing is recomputed: the loss never calls the model's repeated blocks, or "
                    "they are frozen, or its own checkpoints are off in eval mode"
                )
    if SDPA in chosen:
        try:  # with no back end allowed, any call of sdpa raises
            SwitchedModel(context.blueprint(Conditions())).run(sdpa_kernel([]), backward=False)
            reasons[SDPA] = (
                "the model never calls scaled_dot_product_attention, or picks its back end"
            )
        except Refused:
            pass
    return reasons


def _cannot_split(context: ModuleContext) -> str | None:
    if not context.collates_alike:
        return DRAWING_COLLATOR
    blueprint = context.blueprint(Conditions())
    samples = context.sampling.of(blueprint.batch)
    if len(samples) < 2:
        has_others = any(sample_count(x) > 1 for x in context.subject.more_batches.values())
        return None if has_others else "the batch has only one sample"
    with suppress(Refused):
        parts = (dataclasses.replace(blueprint, batch=part.batch()) for part in samples.split(2))
        first, second = (SwitchedModel(part).run().gradients for part in parts)
        if any(x.any() for x in first.values()) and are_equal(first, second):
            return (
                "both halves of the batch give the same gradients, so the loss seems to ignore it"
            )
    return None


def gate_model(
    model: nn.Module | Subject,
    batch: Any = None,
    loss: Loss | None = None,
    *,
    samples: Sequence[Any] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    switches: Sequence[Switch | str] | None = None,
    seed: int = 0,
    gate: GateConfig | None = None,
    registry: Registry | None = None,
    folder: Path | str | None = None,
    **settings: Any,
) -> GateReport:
    """Check that no switch, alone or with others, changes the model's outputs or gradients.

    `loss(model, batch)` returns a scalar, or (sum, count). It is `model(**batch).loss` by default.
    In place of a batch, give `samples` and the `collate` that makes a batch of any list of them.
    The model, the generators and PyTorch's flags come back as they were. Further keywords are
    settings under `gate`, such as `level="full"` or `only={"checkpoint": "reentrant"}`.
    """
    given = {"batch": batch, "loss": loss, "samples": samples, "collate": collate}
    given |= {"switches": switches}
    arguments = {"model": model, **given}
    arguments |= {"seed": seed or None, "gate": gate, "registry": registry, **settings}
    reproduce = rewrite_call(sys._getframe(1), "gate_model", arguments)
    subject = model if isinstance(model, Subject) else Subject(model, batch)
    subject = dataclasses.replace(subject, **{k: x for k, x in given.items() if x is not None})
    if isinstance(settings.get("only"), Mapping):
        settings["only"] = describe(settings["only"]) if settings["only"] else "none"
    registry, gate = registry or default_registry(), (gate or GateConfig()).changed(settings)
    suite = ModuleSuite(subject, gate, registry, seed=seed, reproduce=reproduce)
    return gate_suite(suite, folder, registry)


def requested_suite(subject: Subject, request: GateRequest) -> "ModuleSuite":
    seed, gate = request.config.seed, request.gate
    arguments = {"model": subject, "seed": seed or None, "level": gate.level}
    reproduce = request.reproducer("gate_model", arguments)
    subject = moved(subject, request.device) if request.device else subject
    return ModuleSuite(subject, gate, request.registry, seed=seed, reproduce=reproduce)
