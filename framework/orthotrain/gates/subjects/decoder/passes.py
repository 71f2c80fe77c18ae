"""Computes a small model's logits and gradients through the trainer's own `Backprop`."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import _disable_current_modes

from orthotrain.batch import IGNORED_TARGET, Batch, Output, as_output
from orthotrain.config import ModelConfig
from orthotrain.distributed.sharding import whole
from orthotrain.gates.engine.bounds import Observation, add_noise
from orthotrain.gates.engine.settings import Settings
from orthotrain.gates.engine.state import seed_generators
from orthotrain.gates.subjects.decoder.settings import (
    COMPILE,
    GRAPHS,
    MICRO_BATCH,
    PROCESSES,
    STRATEGY,
)
from orthotrain.masks import DropoutKey
from orthotrain.model import build_model
from orthotrain.registry import Ops
from orthotrain.training.backprop import Backprop, autocast, counted_targets
from orthotrain.training.graphs import WARM_UP_CALLS, Graphed

AUXILIARY = "auxiliary loss "  # the prefix of an auxiliary loss's name in an observation


@dataclass(frozen=True)
class Scenario:
    """Everything that fixes the maths of a pass. No switch may change what it gives."""

    model: ModelConfig
    batch_size: int
    seed: int
    training: bool = True
    noisy_weights: bool = True
    documents: bool = False

    def with_dropout(self, p: float) -> "Scenario":
        model = dataclasses.replace(self.model, dropout=p, attention_dropout=None)
        return dataclasses.replace(self, model=model)

    def build(self, ops: Ops) -> nn.Module:
        model = build_model(self.model, ops, seed=self.seed).train(self.training)
        if self.noisy_weights:
            add_noise(model, self.seed)
        return model

    def batch(self, step: int) -> Batch:
        """The batch for a step.

        Its samples have unequal numbers of targets, which exposes a loss that averages averages.
        Each sample has three documents, whose boundaries differ between samples and between steps.
        """
        generator = torch.Generator().manual_seed(self.seed ^ step)
        shape = 2, self.batch_size, self.model.sequence_length
        with _disable_current_modes():  # so that this isn't taken for one of the model's draws
            tokens, targets = torch.randint(self.model.vocab_size or 1, shape, generator=generator)
            starts = torch.randint(shape[2], shape[:2], generator=generator)
        positions = torch.arange(shape[2])
        targets[0, positions % 7 > 0] = IGNORED_TARGET
        documents = (positions >= starts[..., None]).sum(0)
        return Batch(tokens, targets, documents if self.documents else None)

    def forward(self, model: nn.Module, device: torch.device, step: int) -> Tensor | Output:
        """What the model returns for a step's tokens and targets."""
        batch, key = self.batch(step).to(device), self.key(torch.tensor(step, device=device))
        returned: Tensor | Output = model(batch.tokens, batch.targets, key=key, **batch.keywords())
        return returned

    def seed_step(self, step: int, device: torch.device) -> None:
        """Seed the global generators, from which `nn.Dropout` and the like draw.

        Evaluation gets another seed, so that noise which is wrongly left on in eval mode shows.
        """
        seed_generators(self.seed ^ step ^ self.training << 20, device)

    def key(self, step: Tensor) -> DropoutKey:
        return DropoutKey(2**64 - 1 - self.seed, step)  # a seed that no int64 can hold


def observe(
    scenario: Scenario,
    model: nn.Module,
    ops: Ops,
    steps: Sequence[int],
    *,
    switches: Settings | None = None,
    loss_scale: float = 1.0,
) -> list[Observation]:
    """One observation for each step, all with the same weights.

    Each has "logits", "token losses", "loss", and "grad <parameter>" of the mean loss, in float64.
    It also has any auxiliary losses, which the gradients include.
    """
    switches = switches or {}
    if switches.get(COMPILE):
        torch.compiler.reset()  # past its limit on recompiles, PyTorch would silently run eagerly
    backprop = Backprop(
        model,
        ops.dtype,
        micro_batch_size=switches.get(MICRO_BATCH),
        compile=COMPILE in switches,
        strategy=switches.get(STRATEGY, "ddp") if PROCESSES in switches else None,
    )
    batch = scenario.batch(steps[0]).to(ops.device)
    number = torch.zeros((), dtype=torch.int64, device=ops.device)

    def work() -> Observation:
        targets, key = batch.targets, scenario.key(number)
        model.zero_grad()
        with torch.no_grad(), autocast(ops.device, ops.dtype):
            logits = as_output(backprop.forward(batch.tokens, key=key, **batch.keywords())).value
        weight = loss_scale / counted_targets(targets).double()
        loss, auxiliary, _ = backprop(batch, key, weight)
        losses = cross_entropy(logits.double().flatten(0, 1), targets.flatten(), reduction="none")
        seen = {"logits": logits.double(), "token losses": losses, "loss": loss.double()}
        seen |= {f"{AUXILIARY}{name}": x.double() for name, x in auxiliary.items()}
        for name, x in reversed(list(model.named_parameters())):  # in the order of backward
            gradient = torch.zeros_like(x) if x.grad is None else x.grad
            seen[f"grad {name}"] = whole(gradient).double() / loss_scale
        return seen

    run: Callable[[], Observation] = work
    if switches.get(GRAPHS):
        run = Graphed(work, ops.device)
        for _ in range(WARM_UP_CALLS):
            run()
    observations = []
    for step in steps:
        batch.copy_(scenario.batch(step))
        number.fill_(step)
        scenario.seed_step(step, ops.device)
        observations.append({name: x.cpu() for name, x in run().items()})
    return observations
