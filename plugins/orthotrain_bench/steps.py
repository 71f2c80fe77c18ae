"""Times a whole training step, data loading included: ours, or a peer's."""

import importlib
import itertools
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from orthotrain import Batch, Config, Registry, RunFailed, RunPlan, Session, flops_per_token
from orthotrain_bench.settings import SCALING_LENGTHS, BenchSettings, named_ops, require_known
from orthotrain_bench.timed_step import TimedStep
from orthotrain_bench.timing import median_ms_in_turns, memory_of, synchronize
from orthotrain_bench.workers import Turns

OURS = "orthotrain"
GPU_WARM_UP_STEPS = 3  # after the first, and enough for any contender to capture its graphs


@dataclass
class StepResult:
    """One contender at one shape. Without a time, `note` says why."""

    name: str
    batch_size: int
    sequence_length: int
    dropout: float
    peer: bool = False
    status: str = "timed"  # or skipped, or failed
    note: str = ""
    ops: dict[str, str] = field(default_factory=dict)  # empty for a peer
    cuda_graphs: bool | None = None
    step_ms: float | None = None
    tokens_per_second: float | None = None
    flops_per_second: float | None = None  # of the model's own products, with no recompute counted
    utilisation: float | None = None  # those, over the measured ceiling
    peak_memory_bytes: int | None = None
    activation_bytes: int | None = None  # the peak, less the weights and the optimizer's state
    first_step_seconds: float | None = None  # from building the model to the end of step 1

    @classmethod
    def of(cls, name: str, config: Config, *, peer: bool = False) -> "StepResult":
        model = config.model
        return cls(name, config.trainer.batch_size, model.sequence_length, model.dropout, peer)

    @property
    def shape(self) -> str:
        return f"{self.batch_size}x{self.sequence_length}-p{self.dropout:g}"


class OurStep(TimedStep):
    """The step that the trainer takes."""

    def build(self, plan: RunPlan) -> None:
        plan.config.mark_as_named(["model.sequence_length"])  # it was chosen to be timed
        self.session = _Session(plan.config, registry=plan.registry)
        self.model = self.session.run.model  # `session.model` would add checks to every step

    def take(self, step: int) -> Mapping[str, float]:
        metrics = self.session.step()
        self.uses_graphs = bool(self.session.run.result.cuda_graphs)
        return metrics

    def state_bytes(self) -> int:
        return sum(x.nbytes for x in self.session.run.optimizer.state_dict().values())


def in_one_process(config: Config) -> Config:
    """A step is timed with no other ranks, and with no profiler."""
    trainer = replace(config.trainer, processes=1, strategy="ddp", profile=False)
    return replace(config, trainer=trainer)


def step_peers(registry: Registry) -> dict[str, TimedStep]:
    return registry.gather("orthotrain_step_peers")


def step_contenders(
    config: Config, settings: BenchSettings, registry: Registry
) -> Iterator[tuple[StepResult, Config]]:
    """Each contender's empty row, and the config that it runs, for every shape asked for."""
    scaling, known = settings.suite == "scaling", list(step_peers(registry))
    require_known("bench.peers", settings.peers, known)
    peers = ([] if scaling else known) if settings.peers is None else settings.peers
    lengths = settings.lengths or (SCALING_LENGTHS if scaling else [config.model.sequence_length])
    varies = scaling and "recompute" not in named_ops(config)
    modes = settings.recompute or (registry.names("recompute") if varies else [])
    tokens = config.trainer.batch_size * config.model.sequence_length
    for p, length in itertools.product(settings.dropouts or [config.model.dropout], lengths):
        shaped = replace(
            config,
            model=replace(config.model, sequence_length=length, dropout=float(p)),
            trainer=replace(config.trainer, batch_size=max(1, tokens // length)),
        )
        if not modes:
            yield StepResult.of(OURS, shaped), shaped
        for mode in modes:
            row = StepResult.of(f"{OURS} recompute={mode}", shaped)
            yield row, replace(shaped, ops={**config.ops, "recompute": mode})
        for peer in peers:
            yield StepResult.of(peer, shaped, peer=True), shaped


def bench_step(row: StepResult, config: Config, seconds: float, turns: Turns) -> StepResult:
    registry = Registry()
    step = step_peers(registry)[row.name] if row.peer else OurStep()
    return measure_step(row, step, config, seconds, registry, turns)


def measure_step(
    row: StepResult,
    step: TimedStep,
    config: Config,
    seconds: float,
    registry: Registry,
    turns: Turns,
) -> StepResult:
    """Build a contender and take its first step; then, in its turn, measure it."""
    result, plan, numbers = replace(row), _Plan(config, registry=registry), itertools.count(1)
    device = plan.ops.device
    # No contender's clock counts imports. PyTorch would import this module during step 1.
    importlib.import_module("torch._dynamo")
    step.load(plan)
    plan.batch(1)  # nor does it count drawing the random tokens

    def take_step() -> Tensor | Mapping[str, float]:
        return step.take(next(numbers))

    turns.announce(f"{row.name} at {row.shape}: building, compiling and taking the first step")
    held_before = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    start = time.perf_counter()
    step.build(plan)
    take_step()
    synchronize(device)
    result.first_step_seconds = time.perf_counter() - start
    turns.wait()
    turns.announce(f"{row.name} at {row.shape}: timing")

    def warm_up() -> None:  # graphs are captured here, so the peak has their memory in it
        for _ in range(GPU_WARM_UP_STEPS if device.type == "cuda" else 1):
            take_step()

    added, _ = memory_of(warm_up, device)
    on_gpu = torch.cuda.max_memory_allocated(device) - held_before if device.type == "cuda" else 0
    result.step_ms = median_ms_in_turns(take_step, device, seconds, turns.wait)
    last = take_step()
    if not math.isfinite(last if isinstance(last, Tensor) else last["train/loss"]):
        raise RunFailed("its loss is not finite")

    resident = sum(x.nbytes for x in step.model.parameters()) + step.state_bytes()
    result.peak_memory_bytes = on_gpu or resident + added
    result.activation_bytes = result.peak_memory_bytes - resident
    result.ops = step.session.run.result.ops if isinstance(step, OurStep) else {}
    result.cuda_graphs = step.uses_graphs
    result.tokens_per_second = row.batch_size * row.sequence_length * 1000 / result.step_ms
    flops = flops_per_token(step.model, plan.config.model)
    result.flops_per_second = result.tokens_per_second * flops
    return result


class _Plan(RunPlan):
    def batch(self, step: int) -> Batch:
        return _timed_batch(super().batch(step), step, self.config)


class _Session(Session):
    def batch(self, step: int) -> Batch:
        return _timed_batch(super().batch(step), step, self.config)


def _timed_batch(batch: Batch, step: int, config: Config) -> Batch:
    """The user's batch, or without `data.path` one of random tokens from the whole vocabulary."""
    if config.data.path is not None:
        return batch
    shape, size = batch.tokens.shape, batch.tokens.numel()
    pool = _random_tokens(config.model.vocab_size, max(1 << 20, 2 * size), config.seed)
    at = step * size % (len(pool) - size)
    tokens, targets = pool[at : at + size], pool[at + 1 : at + 1 + size]
    return batch.replace(tokens=tokens.view(shape), targets=targets.view(shape))


@lru_cache(maxsize=1)
def _random_tokens(vocabulary: int, count: int, seed: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).integers(vocabulary, size=count))
