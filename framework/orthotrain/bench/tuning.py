"""Finds the fastest switches for one model on this machine, by timing whole steps.

It changes one op at a time and keeps each change that helps, rather than trying every combination.
"""

import gc
import itertools
import logging
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from orthotrain.batch import Batch
from orthotrain.bench.measuring import OUT_OF_MEMORY, describe_error
from orthotrain.bench.steps import StepResult, bind_config, measure_step
from orthotrain.bench.tables import GIB
from orthotrain.config import PRECISIONS, Config, require, require_at_least
from orthotrain.data import Batches, load_corpus
from orthotrain.errors import RunFailed, UsageError
from orthotrain.gates import GateConfig, GateReport, run_gates
from orthotrain.masks import DropoutKey
from orthotrain.model import build_model
from orthotrain.optim import update_ops
from orthotrain.registry import Registry, default_registry, named_choices
from orthotrain.registry.bound import Function, Tap
from orthotrain.runs.start import with_source_shape
from orthotrain.training.backprop import autocast

log = logging.getLogger(__name__)

WORTHWHILE = 0.98  # a change must save 2% of the time, or noise would pick the winner


@dataclass(kw_only=True)
class TuneSettings:
    """The settings under `tune`."""

    memory_gib: float | None = None  # the most that a step's tensors may take; any when unset
    seconds: float = 0.5  # spent timing each candidate
    compile: bool = False  # also try trainer.compile=true, which can take a minute

    def __post_init__(self) -> None:
        require_at_least(0, "tune", self, "seconds")
        positive = self.memory_gib is None or self.memory_gib > 0
        require(positive, "tune.memory_gib", self.memory_gib, "above 0")


@dataclass(kw_only=True)
class TuneConfig(Config):
    """A run's settings, of which those at `auto` are tuned."""

    tune: TuneSettings = field(default_factory=TuneSettings)


@dataclass
class Candidate:
    changes: dict[str, object]  # to the user's config, by dotted key
    config: Config
    result: StepResult


class Tuner:
    def __init__(self, config: TuneConfig, registry: Registry | None = None) -> None:
        self.config, self.registry = config, registry or default_registry()
        self.candidates: list[Candidate] = []  # all that were tried, in order
        self._rejected: set[tuple[str, object]] = set()  # settings that the gates blame
        shaped = with_source_shape(config)
        self._shape = shaped.model
        self._share = -(-config.trainer.batch_size // config.trainer.processes)
        corpus = load_corpus(shaped.data)
        self._data = replace(shaped.data, document_masks=corpus.has_documents)
        # These two refuse what `train` would.
        self._device = bind_config(self._measurable(config), self.registry).device
        batches = Batches(corpus, self._shape, self._share, config.seed)
        self._updates = update_ops(config.optimizer, self.registry)
        self._calls = self._ops_called(batches.train(1)[:1], corpus.vocab_size)
        # `train` would refuse a name for an op that the run never calls.
        self._used = self._calls.keys() | self._updates
        named = named_choices(config.ops, self.registry)
        self._tunable_ops = [op for op in self.registry.ops if op in self._used and op not in named]

    @torch.no_grad()
    def _ops_called(self, sample: Batch, vocab_size: int) -> dict[str, set[str]]:
        """Each op that the model reaches, with the parts that its calls reach in turn."""
        calls: dict[str, set[str]] = {}

        def note(op: str, function: Function, args: Any, kwargs: Any) -> Any:
            contract = self.registry.op(op)
            parts = contract.parts_in_use(contract.arguments_in_use(kwargs))
            calls.setdefault(op, set()).update(parts)
            return function(*args, **kwargs)

        composed = {op.name: op.baseline for op in self.registry.ops.values() if op.parts}
        tap, config = Tap(), replace(self._measurable(self.config), ops=composed)
        ops = bind_config(config, self.registry, tap.wrap)
        model = build_model(
            replace(self._shape, vocab_size=self._shape.vocab_size or vocab_size), ops
        )
        sample = sample.to(ops.device)
        with tap.listening(note), autocast(ops.device, ops.dtype):
            model(sample.tokens, sample.targets, key=DropoutKey(0), **sample.keywords())
        return calls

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

    def pinned(self, candidate: Candidate) -> Config:
        """The candidate's config, naming each op in use except those that a fused op replaces."""
        chosen = bind_config(self._measurable(candidate.config), self.registry).implementations
        fusions = (one for one in chosen.values() if not one.declares("ops"))
        inside = {part for one in fusions for part in self._calls.get(one.op, ())}
        names = {op: one.name for op, one in chosen.items() if op in self._used - inside}
        return replace(
            candidate.config, ops=names | named_choices(candidate.config.ops, self.registry)
        )

    def _search(self) -> Candidate:
        best = start = self._split_to_fit({})
        # Recompute comes first, so that no slow op is taken for the memory that it saves.
        for op in sorted(self._tunable_ops, key=lambda op: op != "recompute"):
            for name in self.registry.names(op):
                change: dict[str, object] = {f"ops.{op}": name}
                if name == best.result.ops.get(op) or self._rejected & change.items():
                    continue
                if op == "recompute":
                    best = self._better(best, self._split_to_fit(change))
                elif self._runs_here(op, name):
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

    def _runs_here(self, op: str, name: str) -> bool:
        variants = (x for x in self.registry.implementations if (x.op, x.name) == (op, name))
        return any(one.runs_on(self._device) for one in variants)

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
        config, label = _changed(self.config, changes), spell(changes)
        try:
            seconds = self.config.tune.seconds
            result = measure_step(label, self._measurable(config), seconds, registry=self.registry)
            peak = (result.peak_memory_bytes or 0) / GIB
            log.info("%9.2f ms %8.3f GiB  %s", result.step_ms, peak, label)
        except Exception as error:
            result = StepResult.of(label, config)
            result.status, result.note = "skipped", describe_error(error)
            log.info("%25s  %s: %s", "skipped", label, result.note)
        if self._device.type == "cuda":
            gc.collect()  # a step and its CUDA graph refer to each other
            torch.cuda.empty_cache()
        self.candidates.append(Candidate(changes, config, result))
        return self.candidates[-1]

    def _measurable(self, config: Config) -> Config:
        """One process's share of the work."""
        trainer = replace(config.trainer, batch_size=self._share, processes=1, strategy="ddp")
        return replace(config, model=self._shape, data=self._data, trainer=trainer, init_from=None)

    def _failed_gates(self, candidate: Candidate) -> GateReport | None:
        """Gate the combination. A third party's code gets every layer, and in fp32 too."""
        config = self._measurable(self.pinned(candidate))
        ops = bind_config(config, self.registry)
        dtypes, layer = {ops.dtype, torch.float32}, None
        if all(one.built_in for one in ops.implementations.values()):
            dtypes, layer = {ops.dtype}, "orthogonality"
        # A baseline needs no naming, and would only add its own conformance checks.
        names = {k: v for k, v in config.ops.items() if v != self.registry.op(k).baseline}
        whole = GateConfig(level="brief", layer=layer, vary=False, vary_dropout=False)
        gates = [(names, whole)]
        if layer:  # that layer compares only gradients, so each update op is gated separately
            gates = [({op: x for op, x in names.items() if op not in self._updates}, whole)]
            for op in sorted(self._updates & names.keys()):
                gates.append(({op: names[op]}, GateConfig(level="brief", op=op)))
        for (precision, dtype), (named, gate) in itertools.product(PRECISIONS.items(), gates):
            if getattr(torch, dtype) not in dtypes:
                continue
            graphs = bool(candidate.result.cuda_graphs)
            trainer = replace(config.trainer, precision=precision, cuda_graphs=graphs)
            gated = replace(config, ops=named, trainer=trainer)
            try:
                report = run_gates(gated, gate, registry=self.registry)
            except UsageError:
                if getattr(torch, dtype) == ops.dtype:
                    raise
                continue  # a kernel for 16 bits alone
            log.info("Gates for %s, in %s: %r", spell(candidate.changes), precision, report)
            if report.failed:
                return report
        return None


def spell(changes: dict[str, object]) -> str:
    return " ".join(f"{key}={value}" for key, value in changes.items()) or "the config as given"


def _changed(config: Config, changes: dict[str, object]) -> Config:
    sections: dict[str, dict[str, object]] = {"ops": dict(config.ops), "trainer": {}}
    for key, value in changes.items():
        section, _, name = key.partition(".")
        sections[section][name] = value
    trainer = replace(config.trainer, **sections["trainer"])  # type: ignore[arg-type]
    return replace(config, ops=sections["ops"], trainer=trainer)
