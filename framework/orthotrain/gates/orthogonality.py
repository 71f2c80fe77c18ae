"""Layer 3: a combination of switches, against the reference combination in float64."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from orthotrain.config import Config
from orthotrain.distributed.world import run_ranks
from orthotrain.gates.checks import Check, Mismatch, clean_state
from orthotrain.gates.passes import Experiment, Observation, observe
from orthotrain.gates.saving import save_tensors
from orthotrain.gates.session import Session
from orthotrain.gates.settings import (
    ATTENTION_DROPOUT,
    DROPOUT,
    GRAPHS,
    MICRO_BATCH,
    PRECISION,
    PROCESSES,
    SLOW,
    GateConfig,
    Settings,
    dtype_of,
)
from orthotrain.measures import FP32_EPSILON, Measure, rms
from orthotrain.optim import INITIAL_LOSS_SCALE
from orthotrain.registry import default_registry

STEPS = 1, 2**31 + 2, 3  # a captured graph is replayed for all three
FACTOR = 3  # times the RMS error of the reference combination at the same precision


class Target:
    """What one step of an experiment should give, and the RMS error that each tensor may have."""

    def __init__(self, session: Session, experiment: Experiment, dtype: torch.dtype, step: int):
        def reference(dtype: torch.dtype, loss_scale: float = 1.0) -> Observation:
            ops = session.references(dtype)
            return observe(experiment, experiment.build(ops), ops, [step], loss_scale=loss_scale)[0]

        self.truth = session.remember((repr(experiment), step), lambda: reference(torch.float64))
        self.loss_scale = loss_scale(session, experiment, dtype)
        yardstick = reference(dtype, self.loss_scale)
        tokens = len(self.truth["token losses"])
        roundings = torch.finfo(dtype).eps + tokens**0.5 * FP32_EPSILON
        sizes = {name: rms(x) for name, x in self.truth.items()}
        # A gradient that cancels to nothing still carries the rounding of its neighbours.
        typical = statistics.median(size for name, size in sizes.items() if "grad" in name)
        self.bounds = {
            name: FACTOR * rms(yardstick[name] - want)
            + roundings * max(sizes[name], typical if "grad" in name else 0)
            for name, want in self.truth.items()
        }
        # The sum's own error is too noisy to be a yardstick, but it can't pass that of its terms.
        self.bounds["loss"] = tokens * self.bounds["token losses"]

    def compare(self, got: Observation) -> Iterator[Measure]:
        for name, want in self.truth.items():
            if got[name].shape != want.shape:
                raise Mismatch(f"{name} is {tuple(got[name].shape)}, not {tuple(want.shape)}")
            yield Measure(name, rms(got[name] - want), self.bounds[name])


def target(session: Session, experiment: Experiment, dtype: torch.dtype, step: int) -> Target:
    key = repr(experiment), dtype, step
    return session.remember(key, lambda: Target(session, experiment, dtype, step))


def loss_scale(session: Session, experiment: Experiment, dtype: torch.dtype) -> float:
    """In fp16 the trainer's, which it halves until gradients are finite, with room to spare."""

    def settle() -> float:
        ops, scale = session.references(dtype), INITIAL_LOSS_SCALE
        model = experiment.build(ops)
        while scale > 1:
            (seen,) = observe(experiment, model, ops, STEPS[:1], loss_scale=scale)
            if all(x.isfinite().all() for x in seen.values()):
                break
            scale /= 2
        return scale / 8

    plain = experiment.with_dropout(0)
    return session.remember(("scale", repr(plain)), settle) if dtype == torch.float16 else 1.0


def experiment_for(session: Session, settings: Settings) -> Experiment:
    """Each process has one sample more than a micro-batch."""
    batch_size = settings.get(PROCESSES, 1) * (settings.get(MICRO_BATCH, 1) + 1)
    return Experiment(session.model(settings), batch_size, session.config.seed)


@dataclass(frozen=True)
class Orthogonality(Check):
    layer = "orthogonality"

    @property
    def family(self) -> str:
        if self.settings.keys() & SLOW:  # beside which a reference costs nothing
            return self.name
        maths = (self.settings.get(key) for key in (PRECISION, DROPOUT, ATTENTION_DROPOUT))
        return "/".join(map(str, (self.layer, *maths)))

    def measure(self, session: Session) -> list[Measure]:
        experiment, dtype = experiment_for(session, self.settings), dtype_of(self.settings)
        steps = STEPS if GRAPHS in self.settings else STEPS[:2]
        targets = [target(session, experiment, dtype, step) for step in steps]
        look = partial(self._observe, experiment, steps, targets[0].loss_scale)
        if PROCESSES in self.settings:
            in_rank = partial(_in_rank, look, session.config, session.gate)
            seen = run_ranks(in_rank, self.settings[PROCESSES], str(session.device))
        else:
            seen = look(session)
        by_step = [list(one.compare(got)) for one, got in zip(targets, seen, strict=True)]
        for one, got, measures in zip(targets, seen, by_step, strict=True):
            if not all(measure.holds for measure in measures):
                save_tensors(session, self, got=got, want=one.truth)
                break
        return [max(tensor, key=lambda m: m.ratio) for tensor in zip(*by_step, strict=True)]

    def _observe(
        self, experiment: Experiment, steps: Sequence[int], scale: float, session: Session
    ) -> list[Observation]:
        ops = session.ops(self.settings)
        model = experiment.build(ops)
        return observe(experiment, model, ops, steps, switches=self.settings, loss_scale=scale)


def _in_rank(
    look: Callable[[Session], list[Observation]],
    config: Config,
    gate: GateConfig,
    device: torch.device,
) -> list[Observation]:
    session = Session(config, gate, default_registry())
    session.device = device
    with clean_state(device):
        return look(session)
