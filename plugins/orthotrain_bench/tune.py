"""Find the fastest switches for a model on this machine.

It times whole steps. It changes one op at a time and keeps each change that helps, rather than
trying every combination, and writes the winner as a config for `train`.
"""

import gc
import itertools
import json
import logging
import math
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import yaml

from orthotrain import (
    Command,
    Config,
    GateConfig,
    GateReport,
    Ops,
    Registry,
    RunFailed,
    RunPlan,
    UsageError,
    ops_called,
    require,
    run_command,
    run_gates,
)
from orthotrain_bench.settings import named_ops
from orthotrain_bench.steps import OurStep, StepResult, in_one_process, measure_step
from orthotrain_bench.tables import GIB
from orthotrain_bench.timing import OUT_OF_MEMORY, describe_error
from orthotrain_bench.workers import Turns

log = logging.getLogger("orthotrain.tune")

FORMAT = 1  # of tune.json
PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
WORTHWHILE = 0.98  # a change must save 2% of the time, or noise would pick the winner


@dataclass(kw_only=True)
class TuneSettings:
    """The settings under `tune`."""

    memory_gib: float | None = None  # the most that a step's tensors may take; any when unset
    seconds: float = 0.5  # spent timing each candidate
    compile: bool = False  # also try trainer.compile=true, which can take a minute

    def __post_init__(self) -> None:
        require(0 <= self.seconds < math.inf, "tune.seconds", self.seconds, "at least 0")
        positive = self.memory_gib is None or self.memory_gib > 0
        require(positive, "tune.memory_gib", self.memory_gib, "above 0")


@dataclass(kw_only=True)
class TuneConfig(Config):
    """A run's settings, of which those at `auto` are tuned."""

    tune: TuneSettings = field(default_factory=TuneSettings)


@dataclass
class Candidate:
    changes: dict[str, object]  # to the user's config, by dotted key
    result: StepResult


def main(argv: list[str]) -> None:
    run_command(Command("tune", TuneConfig, tune, unused=unused), argv)


def unused(config: TuneConfig) -> list[str]:
    """Every other setting is at least passed on to `train`, in tuned.yaml."""
    return ["resume"]


def tune(config: TuneConfig, folder: Path) -> float | None:
    tuner = Tuner(config)
    try:
        winner = tuner.winner()
    finally:
        tried = [{"changes": one.changes, **asdict(one.result)} for one in tuner.candidates]
        record = json.dumps({"format": FORMAT, "candidates": tried}, indent=1)
        (folder / "tune.json").write_text(record + "\n", encoding="utf-8")

    settings = _settings_to_keep(_changed(config, tuner.pinned(winner)), config, tuner.registry)
    content = {"defaults": ["train", "_self_"], **settings}
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
    text = text.replace("${", r"\${")  # the values are resolved already, and must stay as they are
    (folder / "tuned.yaml").write_text(text, encoding="utf-8")
    print(f"\nThe winner, at {winner.result.step_ms:.2f} ms a step, is {spell(winner.changes)}.")
    print(f"  orthotrain train --config-dir {shlex.quote(str(folder))} --config-name tuned")
    return winner.result.step_ms


class Tuner:
    def __init__(self, config: TuneConfig, registry: Registry | None = None) -> None:
        self.config = config
        self.candidates: list[Candidate] = []  # all that were tried, in order
        self._rejected: set[tuple[str, object]] = set()  # settings that the gates blame
        # Each op that a step calls, with its parts. The first candidate to take a step fills it.
        self._calls: dict[str, list[str]] = {}
        plan = RunPlan(config, registry=registry)
        plan.batch(1)  # with that, it has refused what `train` would
        self.registry, self._device, self._planned = plan.registry, plan.ops.device, plan.config
        self._share = -(-plan.config.trainer.batch_size // config.trainer.processes)

    @property
    def _used(self) -> set[str]:
        """`train` would refuse a name for any other op."""
        return {*self._calls, *itertools.chain(*self._calls.values())}

    def winner(self) -> Candidate:
        """The fastest candidate that fits and passes the gates."""
        while True:
            best = self._search()
            if not (report := self._failed_gates(best)):
                return best
            culprits = {setting for culprit in report.culprits for setting in culprit.items()}
            if not (blamed := culprits & best.changes.items()):
                raise RunFailed(f"The gates fail, so there is no winner.\n\n{report.explain()}")
            log.warning("%s\n\nTuning again without %s.", report.explain(), spell(dict(blamed)))
            self._rejected |= blamed

    def pinned(self, candidate: Candidate) -> dict[str, object]:
        """Its changes, and the name of each op in use except those that a fused op replaces."""
        chosen = self._ops(candidate.changes).implementations
        fusions = (one for one in chosen.values() if not one.declares("ops"))
        inside = {part for one in fusions for part in self._calls.get(one.op, ())}
        names = {op: one.name for op, one in chosen.items() if op in self._used - inside}
        names |= named_ops(self.config)
        return {f"ops.{op}": name for op, name in names.items()} | candidate.changes

    def _search(self) -> Candidate:
        best = start = self._split_to_fit({})
        # Recompute comes first, so that no slow op is taken for the memory that it saves.
        for op in sorted(self.registry.ops, key=lambda op: op != "recompute"):
            is_used = op in self._used if self._calls else op == "recompute"
            if op in named_ops(self.config) or not is_used:
                continue
            for name in self.registry.names(op):
                change: dict[str, object] = {f"ops.{op}": name}
                if name == best.result.ops.get(op) or self._rejected & change.items():
                    continue
                if op == "recompute":
                    best = self._better(best, self._split_to_fit(change))
                elif self._may_try(op, name):
                    best = self._better(best, self._measure(best.changes | change))
        compiles = self.config.tune.compile and self.config.trainer.compile == "auto"
        if compiles and ("trainer.compile", True) not in self._rejected:
            best = self._better(best, self._measure(best.changes | {"trainer.compile": True}))
        if best.result.peak_memory_bytes is None:
            raise RunFailed(f"No candidate could take a step: {start.result.note}.")
        if not self._fits(best):
            raise UsageError(
                f"Nothing fits tune.memory_gib={self.config.tune.memory_gib}: the smallest "
                f"candidate took {best.result.peak_memory_bytes / GIB:.3f} GiB.\n"
                "Raise the limit, or use a smaller model."
            )
        return best

    def _may_try(self, op: str, name: str) -> bool:
        """An implementation that computes in a coarser type is the user's to choose."""
        variants = (x for x in self.registry.implementations if (x.op, x.name) == (op, name))
        return any(one.runs_on(self._device) and not one.computes_in for one in variants)

    def _split_to_fit(self, changes: dict[str, object]) -> Candidate:
        """With the largest micro-batch that fits, unless the user has set one."""
        candidate, size = self._measure(changes), self._share
        while size > 1 and self.config.trainer.micro_batch_size is None:
            failed = candidate.result.note not in ("", OUT_OF_MEMORY)
            if failed or self._fits(candidate):
                break
            size = (size + 1) // 2
            candidate = self._measure(changes | {"trainer.micro_batch_size": size})
        return candidate

    def _fits(self, candidate: Candidate) -> bool:
        peak, limit = candidate.result.peak_memory_bytes, self.config.tune.memory_gib
        return peak is not None and (limit is None or peak <= limit * GIB)

    def _better(self, best: Candidate, other: Candidate) -> Candidate:
        """The faster if both fit, and else the smaller."""
        if self._fits(best) and self._fits(other):
            pays = (other.result.step_ms or 0) < WORTHWHILE * (best.result.step_ms or 0)
            return other if pays else best
        return min(best, other, key=lambda one: one.result.peak_memory_bytes or torch.inf)

    def _measure(self, changes: dict[str, object]) -> Candidate:
        if known := next((one for one in self.candidates if one.changes == changes), None):
            return known
        label, config = spell(changes), self._measurable(changes)
        result = StepResult.of(label, config)
        try:
            # Each session would say the same of the settings as the first.
            with _logging_above(logging.WARNING if self.candidates else logging.INFO):
                result = self._time(result, config)
            peak = (result.peak_memory_bytes or 0) / GIB
            log.info("%9.2f ms %8.3f GiB  %s", result.step_ms, peak, label)
        except Exception as error:
            result.status, result.note = "skipped", describe_error(error)
            log.info("%25s  %s: %s", "skipped", label, result.note)
        if self._device.type == "cuda":
            gc.collect()  # a step and its CUDA graph refer to each other
            torch.cuda.empty_cache()
        self.candidates.append(Candidate(changes, result))
        return self.candidates[-1]

    def _time(self, row: StepResult, config: Config) -> StepResult:
        step = OurStep()
        result = measure_step(row, step, config, self.config.tune.seconds, self.registry, Turns())
        self._calls = self._calls or ops_called(step.session)
        return result

    def _measurable(self, changes: dict[str, object]) -> Config:
        """One process's share of the work."""
        share: dict[str, object] = {"trainer.batch_size": self._share}
        return _changed(in_one_process(self._planned), changes | share)

    def _ops(self, changes: dict[str, object]) -> Ops:
        return RunPlan(self._measurable(changes), registry=self.registry).ops

    def _failed_gates(self, candidate: Candidate) -> GateReport | None:
        """Gate the combination. A third party's code gets every layer, and in fp32 too."""
        pinned = self.pinned(candidate)
        config, ops = self._measurable(pinned), self._ops(pinned)
        dtypes, layer = {ops.dtype, torch.float32}, None
        if all(one.built_in for one in ops.implementations.values()):
            dtypes, layer = {ops.dtype}, "orthogonality"
        # A baseline needs no naming, and would only add its own conformance checks.
        names = {k: v for k, v in named_ops(config).items() if v != self.registry.op(k).baseline}
        whole = GateConfig(level="brief", layer=layer, vary=False, vary_dropout=False)
        gates = [(names, whole)]
        if layer:  # that layer compares only gradients, so each update op is gated separately
            updates = sorted(op for op in names if self.registry.op(op).writes)
            gates = [({op: x for op, x in names.items() if op not in updates}, whole)]
            for op in updates:
                gates.append(({op: names[op]}, GateConfig(level="brief", op=op)))
        for (dtype, precision), (named, gate) in itertools.product(PRECISIONS.items(), gates):
            if dtype not in dtypes:
                continue
            graphs = bool(candidate.result.cuda_graphs)
            trainer = replace(config.trainer, precision=precision, cuda_graphs=graphs)
            gated = replace(config, ops=named, trainer=trainer)
            try:
                report = run_gates(gated, gate, registry=self.registry)
            except UsageError:
                if dtype == ops.dtype:
                    raise
                continue  # a kernel for 16 bits alone
            log.info("Gates for %s, in %s: %r", spell(candidate.changes), precision, report)
            if report.failed:
                return report
        return None


@contextmanager
def _logging_above(level: int) -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(max(level, before))
    try:
        yield
    finally:
        logging.disable(before)


def spell(changes: dict[str, object]) -> str:
    return " ".join(f"{key}={value}" for key, value in changes.items()) or "the config as given"


def _changed(config: Config, changes: dict[str, object]) -> Config:
    sections: dict[str, dict[str, object]] = {"ops": dict(config.ops), "trainer": {}}
    for key, value in changes.items():
        section, _, name = key.partition(".")
        sections[section][name] = value
    trainer = replace(config.trainer, **sections["trainer"])  # type: ignore[arg-type]
    return replace(config, ops=sections["ops"], trainer=trainer)


def _settings_to_keep(tuned: Config, given: Config, registry: Registry) -> dict[str, Any]:
    """Those that differ from the defaults, and those that were named, which `init_from` heeds."""
    options = {name: registry.options(name, {}) for name in given.plugins}
    defaults = asdict(Config(ops=dict.fromkeys(given.ops, "auto"), plugins=options))
    values = asdict(tuned)
    del values["tune"], values["resume"]
    return _departures(values, defaults, given.named_settings())


def _departures(
    values: dict[str, Any], defaults: dict[str, Any], named: set[str], prefix: str = ""
) -> dict[str, Any]:
    departures = {}
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            if inner := _departures(value, defaults[key], named, f"{prefix}{key}."):
                departures[key] = inner
        elif key not in defaults or value != defaults[key] or prefix + key in named:
            departures[key] = value
    return departures
