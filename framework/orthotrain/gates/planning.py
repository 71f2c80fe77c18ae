"""The list of checks that a run's settings come to."""

import fnmatch
from collections.abc import Iterator

from orthotrain.errors import Declined, UsageError
from orthotrain.gates.axes import Space, candidates, obstacle, precisions
from orthotrain.gates.checks import Check, Omitted
from orthotrain.gates.combinations import combinations, subjects, usual
from orthotrain.gates.conformance import VARIANTS, Conformance
from orthotrain.gates.custom import Custom, Gate
from orthotrain.gates.invariants import RULES, Invariant
from orthotrain.gates.orthogonality import Orthogonality
from orthotrain.gates.session import Session
from orthotrain.gates.settings import (
    DROPOUT,
    LAYERS,
    LEVELS,
    PRECISION,
    Settings,
    describe,
    dtype_of,
    precision_setting,
)
from orthotrain.ops import BUILT_IN_OPS
from orthotrain.ops.contract import Case, Op, Property, Request

SIZES = "small", "medium", "large"  # each level adds the next


class Plan:
    """Raises `UsageError` if what was named can't run here, or selects nothing."""

    def __init__(self, session: Session, *, only_named: bool = False) -> None:
        """`only_named` leaves out the conformance of the ops that are at auto."""
        self.session, gate = session, session.gate
        self.method = ""  # how the combinations were picked
        self._labels: set[str] = set()
        for op, name in session.named.items():
            session.find(op, name)
            if why := obstacle(session, op, name):
                raise Declined(_cannot_run(op, name, why, session))
        layers = {gate.layer} if gate.layer else set(LAYERS)
        if gate.op:
            layers &= {"conformance"}
        if gate.case:
            layers -= {"orthogonality"}

        self.checks: list[Check] = []
        if "conformance" in layers:
            for one in [session.registry.op(gate.op)] if gate.op else session.registry.ops.values():
                if one.name in session.named or not only_named:
                    self.checks += self._conformance(one)
        if layers - {"conformance"}:
            self.checks += self._model_checks(layers)
        if not self.checks or (gate.case and all(isinstance(x, Omitted) for x in self.checks)):
            known = f" The cases are {', '.join(sorted(self._labels))}." if self._labels else ""
            asked = {f"gate.{key}": getattr(gate, key) for key in ("layer", "op", "case")}
            selection = describe({key: value for key, value in asked.items() if value})
            raise UsageError(f"{selection} selects no check.{known}")
        for number, problem in enumerate(session.registry.problems, start=1):
            self.checks.append(Omitted({}, f"plugins/broken plugin {number}", problem))

    def _selects(self, label: str) -> bool:
        if label.rpartition(".")[2] not in VARIANTS:
            self._labels.add(label)
        return fnmatch.fnmatchcase(label, self.session.gate.case or "*")

    def _conformance(self, op: Op) -> Iterator[Check]:
        """Case by case, so that implementations share the work of the reference."""
        session, names = self.session, []
        for name in candidates(session, op.name):
            if why := obstacle(session, op.name, name):
                yield Omitted({}, f"conformance/{op.name}={name}", why)
            else:
                names.append(name)
        try:
            cases: list[Case | Property] = [*op.cases(), *op.properties()]
        except Exception:  # the plugin's own, which a check will raise again and report
            yield from (Conformance({f"ops.{op.name}": name}, op.name, "cases") for name in names)
            return
        # A built-in reference is plain PyTorch, where strides and manners of calling don't matter.
        plain = op.baseline if op.name in BUILT_IN_OPS and op.name not in session.named else None
        kernels = [
            x for x in names if x != plain or session.find(op.name, x).function is not op.reference
        ]
        for index, case in enumerate(cases):
            if SIZES.index(case.size) > LEVELS.index(session.level) and not session.gate.case:
                continue
            variants = [""]
            if isinstance(case, Case) and (case.varied or index == 0):
                variants += [
                    x for x in VARIANTS if x != "other-gpu" or session.device.type != "cpu"
                ]
            wanted = {name: self._precisions(op, name, case) for name in names}
            for precision in precisions(session):
                for variant in variants:
                    tried = kernels if variant else names
                    for name in (name for name in tried if precision in wanted[name]):
                        settings = {f"ops.{op.name}": name} | precision_setting(precision)
                        check = Conformance(settings, op.name, case.name, case.size, variant)
                        if self._selects(check.label):
                            yield check

    def _precisions(self, op: Op, name: str, case: Case | Property) -> list[str]:
        """All that apply, but only the finest for a case that is slow on this device."""
        session, one = self.session, self.session.find(op.name, name)
        if isinstance(case, Property) and not case.binds(name, session.device.type):
            return []
        wanted = [x for x in precisions(session) if x in case.precisions]
        on_cpu = session.device.type == "cpu" and session.level != "full"
        if case.size == "large" or (case.size == "medium" and on_cpu):
            requests = {x: Request(session.device, dtype_of({PRECISION: x})) for x in wanted}
            return ([x for x in wanted if not one.reasons(requests[x])] or wanted)[:1]
        return wanted

    def _model_checks(self, layers: set[str]) -> Iterator[Check]:
        space = Space(self.session)
        _refuse_unless_trainable(space)
        if "invariants" in layers:
            yield from (check for check in _invariants(space) if self._selects(check.label))
        if "custom" in layers:
            yield from self._custom(subjects(space))
        if "orthogonality" in layers:
            picked, self.method = combinations(space)
            if not picked:
                raise Declined(f"No combination can run: {'; '.join(space.omitted.values())}.")
            yield from map(Orthogonality, picked)
            for subject, reason in space.omitted.items():
                yield Omitted({}, f"orthogonality/{subject}", reason)

    def _custom(self, chosen: list[Settings]) -> Iterator[Check]:
        session = self.session
        for index, plugin in enumerate(session.registry.plugins):
            try:
                gates = plugin.collect("orthotrain_gates", Gate)
            except Exception:  # as with an op's cases
                yield Custom({}, index, plugin.name)
                continue
            for gate in (gate for gate in gates if self._selects(gate.name)):
                if gate.slow and session.level != "full" and not session.gate.case:
                    yield Omitted({}, f"custom/{gate.name}", "it takes gate.level=full")
                else:
                    yield from (Custom(settings, index, gate.name) for settings in chosen)


def _invariants(space: Space) -> Iterator[Check]:
    everyone = subjects(space, unvaried="ops.recompute")  # which has an invariant of its own
    for name, rule in RULES.items():
        chosen = everyone
        if rule.varies:
            key = f"ops.{rule.varies}"
            values = [value for value in space.ops.get(key, ()) if value]
            chosen = [one | value for one in usual(space) for value in values]
        for settings in chosen:
            if not (rule.fp32_only and PRECISION in settings):
                yield Invariant(settings, name)


def _cannot_run(op: str, name: str, why: str, session: Session) -> str:
    advice = f"Use ops.{op}=auto"
    if session.device.type == "cpu" and not session.interpreted:
        advice += ", or run on a GPU. For Triton kernels, gate.interpreter=true may serve"
    return f"ops.{op}={name} can't run here: {why}.\n{advice}."


def _refuse_unless_trainable(space: Space) -> None:
    """The named implementations must serve some model. If not, say what `train` would."""
    session, refusals = space.session, []
    for precision in space.axes[PRECISION]:
        for dropout in space.axes[DROPOUT]:
            for shape in session.shapes(dropout):
                try:
                    space.bind(session.named, shape, precision)
                except Declined as refusal:
                    refusals.append(refusal)
                else:
                    return
    raise refusals[0]
