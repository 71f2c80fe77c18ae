"""From failed checks to culprits: the smallest sets of settings that fail, and where."""

import dataclasses
import json
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from orthotrain.config import ModelConfig
from orthotrain.gates.checks import Check, Result
from orthotrain.gates.conformance import Conformance
from orthotrain.gates.custom import Custom
from orthotrain.gates.orthogonality import Orthogonality
from orthotrain.gates.session import Session
from orthotrain.gates.settings import (
    ATTENTION_DROPOUT,
    DROPOUT,
    PRECISION,
    PROCESSES,
    SLOW,
    STRATEGY,
    Settings,
    chosen_ops,
    describe,
    without,
)
from orthotrain.gates.tracing import Departure, Trace

Perform = Callable[[Check], Result]


@dataclass
class Finding:
    culprit: Settings
    example: Result  # a failure that has no more than the culprit's settings
    command: str  # reproduces the example
    departure: Departure | None = None
    failures: list[Result] = field(default_factory=list)

    def explains(self, settings: Settings) -> bool:
        """Whether the settings include the culprit. One rate of dropout is as good as another."""
        return all(
            key in settings and (key == DROPOUT or settings[key] == value)
            for key, value in self.culprit.items()
        )

    def __str__(self) -> str:
        lines = {
            "Culprit": describe(self.culprit),
            "Check": f"{self.example.check.name} ({len(self.failures)} failed in all)",
            "Failure": self.example.detail,
            "Departs at": self.departure,
            "Reproduce": self.command,
        }
        return "\n".join(f"{label + ':':<12}{text}" for label, text in lines.items() if text)


def attribute(session: Session, results: list[Result], perform: Perform) -> list[Finding]:
    """One finding for each culprit. Together they account for every failure."""
    failures = [result for result in results if result.status == "failed"]
    findings: list[Finding] = []
    # Layer 3 goes before the invariants, since it can also tell whether dropout is needed.
    order = "conformance", "orthogonality", "invariants", "custom"
    failures.sort(key=lambda x: (order.index(x.check.layer), len(x.check.settings)))
    for failure in failures:
        suspects = failure.check.settings | failure.check.implied
        finding = next((one for one in findings if one.explains(suspects)), None)
        if finding is None:
            if isinstance(failure.check, Conformance):
                new = _blame_implementation(session, failure, results)
            else:
                new = _blame_combination(session, failure, perform)
            finding = next((one for one in findings if one.culprit == new.culprit), new)
            if finding is new:
                absorbed = [one for one in findings if new.explains(one.culprit)]
                new.failures += [result for one in absorbed for result in one.failures]
                findings = [one for one in findings if all(one is not x for x in absorbed)] + [new]
        finding.failures.append(failure)
    for finding in findings:
        finding.departure = _locate(finding, perform)
    return sorted(findings, key=lambda one: (len(one.culprit), describe(one.culprit)))


def _blame_implementation(session: Session, failure: Result, results: list[Result]) -> Finding:
    """The precision shares the blame only if the implementation is sound in fp32."""
    alone = without(failure.check.settings, PRECISION)
    in_fp32 = {
        result.status
        for result in results
        if isinstance(result.check, Conformance) and result.check.settings == alone
    }
    culprit = failure.check.settings if in_fp32 - {"skipped"} == {"passed"} else alone
    return Finding(culprit, failure, reproducing_command(session, failure.check))


def _blame_combination(session: Session, failure: Result, perform: Perform) -> Finding:
    """Drop one setting at a time, the slow ones first, for as long as the check still fails."""
    tried: list[Settings] = []
    while True:
        settings = failure.check.settings
        keys = sorted(settings, key=lambda key: key not in SLOW)
        options = [without(settings, key, *_dependents(settings, key)) for key in keys]
        for fewer in (option for option in options if option not in tried):
            tried.append(fewer)
            result = perform(dataclasses.replace(failure.check, settings=fewer))
            if result.status == "failed":
                failure = result
                break
        else:
            break
    culprit = settings | failure.check.implied
    if not settings and isinstance(failure.check, Custom):
        culprit = {"gate.case": failure.check.gate}
    elif not chosen_ops(settings) and (session.own_model or not settings):
        culprit = {"model._target_": session.config.model._target_} | culprit
    return Finding(culprit, failure, reproducing_command(session, failure.check))


def _dependents(settings: Settings, key: str) -> list[str]:
    """Settings that mean nothing once `key` is gone."""
    if key == DROPOUT and settings.get(ATTENTION_DROPOUT) == 0:
        return [ATTENTION_DROPOUT]
    return [STRATEGY] if key == PROCESSES else []


def _locate(finding: Finding, perform: Perform) -> Departure | None:
    """The place in the model if it shows there, and else the side of the op that failed."""
    in_model = [finding.example, *finding.failures]
    in_model = [x for x in in_model if x.check.layer in (Orthogonality.layer, "invariants")]
    if in_model:
        check = in_model[0].check
        for measure in perform(Trace(check.settings | check.implied)).measures:
            if isinstance(measure, Departure):
                return measure
    check, worst = finding.example.check, finding.example.worst
    if worst is None or worst.holds or worst.at_least or isinstance(check, Custom):
        return None
    is_gradient = "grad" in worst.what
    if isinstance(check, Conformance):
        op, module = check.op, ""
    else:  # no one call is wrong by itself, so name the first parameter that backward gets wrong
        op = " or ".join(chosen_ops(finding.culprit))
        module = worst.what.removeprefix("grad ") if is_gradient else ""
    direction = "backward" if is_gradient else "forward"
    return Departure(worst.what, worst.error, worst.bound, op, direction, module)


def reproducing_command(session: Session, check: Check) -> str:
    config = session.config
    settings: Settings = check.settings | {PRECISION: check.settings.get(PRECISION, "fp32")}
    if isinstance(check, Conformance):
        selection: Settings = {"gate.op": check.op, "gate.case": check.label}
    else:
        settings |= dict(_model_overrides(config.model))
        selection = {"gate.vary": False, "gate.layer": check.layer}
        if isinstance(check, Orthogonality):
            selection[DROPOUT] = check.settings.get(DROPOUT, 0)
        else:
            selection["gate.case"] = check.label
        if session.gate.level != "default":
            selection["gate.level"] = session.gate.level
    settings |= selection
    if session.interpreted:
        settings["gate.interpreter"] = True
    elif config.trainer.device != "auto":
        settings["trainer.device"] = config.trainer.device
    if config.seed:
        settings["seed"] = config.seed
    for plugin in config.plugins:
        given, usual = (session.registry.options(plugin, x) for x in (config.plugins, None))
        for name, value in vars(given).items() if given else ():
            if value != getattr(usual, name):
                settings[f"plugins.{plugin}.{name}"] = value
    overrides = (shlex.quote(f"{key}={_spelled(value)}") for key, value in settings.items())
    return " ".join(["orthotrain", "gate", *overrides])


def _model_overrides(model: ModelConfig) -> Iterator[tuple[str, Any]]:
    """What the gates take from the user's model, where that isn't the default."""
    replaced = "layers", "sequence_length", "vocab_size", "dropout", "attention_dropout", "options"
    for name, default in vars(ModelConfig()).items():
        if name not in replaced and getattr(model, name) != default:
            yield f"model.{name}", getattr(model, name)
    yield from ((f"++model.options.{name}", value) for name, value in model.options.items())


def _spelled(value: Any) -> str:
    """A value in Hydra's override grammar."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_spelled(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_spelled, value)) + "]"
    if isinstance(value, str) and re.fullmatch(r"[A-Za-z_][\w.:/-]*", value, re.ASCII):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)
