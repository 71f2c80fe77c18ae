"""A small version of the configured model, its batches, and its passes through the trainer's code.

The reference combination has none of the switches below: the baseline of each op, fp32, no dropout,
and one eager pass in one process.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import _disable_current_modes

from orthotrain.batch import IGNORED_TARGET, Batch, Output, as_output
from orthotrain.config import ModelConfig
from orthotrain.errors import Declined
from orthotrain.gates.calls.context import OpContext, chosen_ops, dtype_of, precision_of
from orthotrain.gates.engine.bounds import Observation, add_noise
from orthotrain.gates.engine.checks import Check
from orthotrain.gates.engine.settings import Settings
from orthotrain.gates.engine.state import seed_generators
from orthotrain.gates.passes.checks import observed_gradients
from orthotrain.masks import DropoutKey
from orthotrain.model import build_model
from orthotrain.ops.contract import Request
from orthotrain.optim import INITIAL_LOSS_SCALE
from orthotrain.registry import Ops, model_request
from orthotrain.training.backprop import Backprop, autocast, counted_targets
from orthotrain.training.graphs import WARM_UP_CALLS, Graphed

# The trainer's switches, by the keys that set them on the command line.
DROPOUT = "model.dropout"
ATTENTION_DROPOUT = "model.attention_dropout"
WINDOW = "model.window"
DOCUMENTS = "data.document_masks"
MICRO_BATCH = "trainer.micro_batch_size"
GRAPHS = "trainer.cuda_graphs"
COMPILE = "trainer.compile"
PROCESSES = "trainer.processes"
STRATEGY = "trainer.strategy"
SLOW = COMPILE, PROCESSES
MATHS = DROPOUT, ATTENTION_DROPOUT, WINDOW, DOCUMENTS  # these change the reference too

SEQUENCE_LENGTH = 141  # ends inside the second tile of 128
INTERPRETED_LENGTH = 37  # the interpreter takes milliseconds for each row
STEPS = 1, 2**31 + 2, 3  # a captured graph is replayed for all three
AUXILIARY = "auxiliary loss "  # the prefix of an auxiliary loss's name in an observation


@dataclass(frozen=True)
class TrainerCheck(Check):
    """A check whose settings are the trainer's switches."""

    @property
    def precision(self) -> str:
        return precision_of(self.settings)

    @property
    def fragile(self) -> bool:
        return GRAPHS in self.settings  # a failed capture leaves its stream unusable


class TrainerContext(OpContext):
    @property
    def named_classes(self) -> dict[str, str]:
        """The settings that name a class for the model or a part of it."""
        return self.config.model.own_classes

    def parts_in_use(self, op: str) -> tuple[str, ...]:
        """The ops that a fusion replaces under this model's settings."""
        request = model_request(op, self.config.model, self.device, torch.float32)
        return self.registry.op(op).parts_in_use(request.arguments)

    @functools.cached_property
    def models(self) -> "SmallModels":
        return SmallModels(self)

    def scenario(self, settings: Settings) -> "Scenario":
        """The model and batch to try a combination on.

        Each process gets one sample more than a micro-batch holds, so that the split is uneven.
        """
        batch_size = settings.get(PROCESSES, 1) * (settings.get(MICRO_BATCH, 1) + 1)
        model = self.models.serving(settings)
        return Scenario(model, batch_size, self.config.seed, documents=DOCUMENTS in settings)

    def loss_scale(self, scenario: "Scenario", dtype: torch.dtype) -> float:
        """1, or in fp16 an eighth of the scale at which the trainer would settle."""

        def settle() -> float:
            run = SmallRun(self, scenario, self.references(dtype), loss_scale=INITIAL_LOSS_SCALE)
            while run.loss_scale > 1 and not all(x.isfinite().all() for x in run.step(1).values()):
                run.loss_scale /= 2
            return run.loss_scale / 8

        key = "scale", repr(scenario.with_dropout(0))
        return self.cache.get(key, settle) if dtype == torch.float16 else 1.0


class SmallModels:
    """A few small shapes of the user's model, since an implementation may decline the first."""

    def __init__(self, context: OpContext) -> None:
        self.context = context
        self.length = INTERPRETED_LENGTH if context.interpreted else SEQUENCE_LENGTH
        self.widest_window = self.length // 3 + 2  # a wider one hides too few keys to matter
        self._reasons = functools.cache(self._ask)
        self._shapes = {narrow: list(self._shrunk(narrow)) for narrow in (False, True)}

    def serving(self, settings: Settings, *, narrow: bool = False) -> ModelConfig:
        """The first small model that no implementation in the combination declines.

        Raises `Declined` if there is none.
        """
        refusals = []
        for shape in self.candidates(settings, narrow=narrow):
            refusal = self._refusal(settings, shape)
            if not refusal:
                return shape
            refusals.append(refusal)
        raise refusals[0]

    def candidates(self, settings: Settings, *, narrow: bool = False) -> Iterator[ModelConfig]:
        p, attention_p = settings.get(DROPOUT, 0.0), settings.get(ATTENTION_DROPOUT)
        for shape in self._shapes[narrow]:
            window = settings.get(WINDOW, shape.window)
            yield dataclasses.replace(
                shape, dropout=p, attention_dropout=attention_p, window=window
            )

    def _refusal(self, settings: Settings, shape: ModelConfig) -> Declined | None:
        device, dtype = self.context.device, dtype_of(settings)
        for op, name in chosen_ops(settings).items():
            request = model_request(op, shape, device, dtype, documents=DOCUMENTS in settings)
            if reasons := self._reasons(op, name, dataclasses.replace(request, own_masks=True)):
                return self.context.find(op, name).declined("declines", reasons)
        return None

    def _ask(self, op: str, name: str, request: Request) -> list[str]:
        return self.context.find(op, name).reasons(request)

    def _shrunk_windows(self, model: ModelConfig) -> list[int | None]:
        """The small model's windows, narrowest first. None, for full attention, comes last."""
        windows = sorted({min(size, self.widest_window) for size in model.windows if size})
        return [*windows[:1], None] if None in model.windows else [*windows]

    def _shrunk(self, narrow: bool) -> Iterator[ModelConfig]:
        """Small versions of the user's model. `narrow` starts with the size that invariants use."""
        context = self.context
        yours = context.config.model
        layers = (1 if context.interpreted else 2) * (2 if narrow else 1)
        short = dataclasses.replace(
            yours,
            layers=layers,
            window=self._shrunk_windows(yours)[:layers],
            sequence_length=self.length,
            vocab_size=16 if narrow else 61,
        )

        def two_heads(size: int, mlp_width: int = 40) -> ModelConfig:
            kv_heads = 1 if yours.key_value_heads < yours.heads else None
            return dataclasses.replace(
                short,
                heads=2,
                kv_heads=kv_heads,
                head_dim=None,
                width=2 * size,
                mlp_width=mlp_width,
            )

        if narrow:
            yield two_heads(16)
        elif context.level == "brief" and not context.interpreted and yours.width <= 1024:
            yield short  # with so few combinations, the real width is affordable
        yield from (two_heads(yours.head_size), two_heads(64, 256), two_heads(128, 512), short)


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


class SmallRun:
    """A scenario's model on some ops. It takes the trainer's passes, and never an update."""

    def __init__(
        self,
        context: TrainerContext,
        scenario: Scenario,
        ops: Ops,
        switches: Settings | None = None,
        loss_scale: float | None = None,
    ) -> None:
        self.scenario, self.ops, self.switches = scenario, ops, switches or {}
        self.loss_scale = loss_scale or context.loss_scale(scenario, ops.dtype)
        self.model = scenario.build(ops)

    def step(self, step: int, *watchers: AbstractContextManager[Any]) -> Observation:
        """Observe one step, inside the contexts in `watchers`."""
        with ExitStack() as stack:
            for watcher in watchers:
                stack.enter_context(watcher)
            (seen,) = self.steps([step])
        return seen

    def steps(self, steps: Sequence[int]) -> list[Observation]:
        """One observation for each step.

        Each has "logits", "token losses", "loss", and "grad <parameter>" of the mean loss, in
        float64. It also has any auxiliary losses, which the gradients include.
        """
        scenario, switches, device = self.scenario, self.switches, self.ops.device
        if COMPILE in switches:
            # Past its limit on recompiles, PyTorch would silently run eagerly.
            torch.compiler.reset()
        backprop = Backprop(
            self.model,
            self.ops.dtype,
            micro_batch_size=switches.get(MICRO_BATCH),
            compile=COMPILE in switches,
            strategy=switches.get(STRATEGY, "ddp") if PROCESSES in switches else None,
        )
        batch = scenario.batch(steps[0]).to(device)
        number = torch.zeros((), dtype=torch.int64, device=device)
        run: Callable[[], Observation] = partial(self._observe, backprop, batch, number)
        if GRAPHS in switches:
            run = Graphed(run, device)
            for _ in range(WARM_UP_CALLS):
                run()
        observations = []
        for step in steps:
            batch.copy_(scenario.batch(step))
            number.fill_(step)
            scenario.seed_step(step, device)
            observations.append({name: x.cpu() for name, x in run().items()})
        return observations

    def _observe(self, backprop: Backprop, batch: Batch, step: Tensor) -> Observation:
        targets, key = batch.targets, self.scenario.key(step)
        self.model.zero_grad()
        with torch.no_grad(), autocast(self.ops.device, self.ops.dtype):
            logits = as_output(backprop.forward(batch.tokens, key=key, **batch.keywords())).value
        weight = self.loss_scale / counted_targets(targets).double()
        loss, auxiliary, _ = backprop(batch, key, weight)
        losses = cross_entropy(logits.double().flatten(0, 1), targets.flatten(), reduction="none")
        seen = {"logits": logits.double(), "token losses": losses, "loss": loss.double()}
        seen |= {f"{AUXILIARY}{name}": x.double() for name, x in auxiliary.items()}
        in_order_of_backward = reversed(list(self.model.named_parameters()))
        return seen | observed_gradients(in_order_of_backward, self.loss_scale, torch.float64)
