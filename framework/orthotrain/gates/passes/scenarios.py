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

from orthotrain.batch import IGNORED_TARGET, Batch, Output, logits_of, loss_of
from orthotrain.config import Config, ModelConfig, ObjectiveConfig, TrainerConfig
from orthotrain.data import Batches
from orthotrain.errors import Declined, UsageError
from orthotrain.gates.calls.context import OpContext, References, chosen_ops, dtype_of, precision_of
from orthotrain.gates.engine.bounds import Observation, add_noise
from orthotrain.gates.engine.checks import Check
from orthotrain.gates.engine.settings import Settings
from orthotrain.gates.engine.state import keeping_generators
from orthotrain.gates.passes.oracles import observed_gradients
from orthotrain.masks import DropoutKey
from orthotrain.model import keeps_contract, takes_key
from orthotrain.ops.contract import Request
from orthotrain.optim import INITIAL_LOSS_SCALE
from orthotrain.registry import Ops, model_request
from orthotrain.runs.start import Start
from orthotrain.system.generators import seed_generators
from orthotrain.system.graphs import WARM_UP_CALLS, Graphed
from orthotrain.training.backprop import Backprop, autocast
from orthotrain.training.build import BuiltModel, RunPlan
from orthotrain.training.dry_runs import noting_calls
from orthotrain.training.objective import Objective, divisor_of, for_objective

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
LAYOUT_SAMPLES = 8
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
    def named_objective(self) -> Settings:
        """The setting that names the objective, unless that is the default."""
        name = self.config.objective.name
        return {} if name == ObjectiveConfig.name else {"objective.name": name}

    @functools.cached_property
    def keeps_contract(self) -> bool:
        """Whether the model promises what `orthotrain.Decoder` does."""
        scenario = Scenario(next(self.models.candidates({}, narrow=True)), 1, seed=0)
        try:
            return keeps_contract(SmallRun(self, scenario, self.references(torch.float32)).model)
        except Exception:  # the checks will report it
            return False

    @functools.cached_property
    def ops_called(self) -> set[str]:
        """The ops that the model and the objective use."""
        try:
            return self._try_on_references(self.models)
        except UsageError:
            raise
        except Exception:  # the checks will report it
            return set(self.registry.ops)

    def _try_on_references(self, models: "SmallModels") -> set[str]:
        """Compute one loss on the CPU, and return the ops that it called."""
        shape = next(models.candidates({DROPOUT: 0.2}))
        scenario = Scenario(shape, 2, seed=0, objective=self.config.objective, layout=models.layout)
        ops = References(self.registry, torch.device("cpu"), torch.float64, None)
        with keeping_generators(self.device), noting_calls(ops, self.registry) as called:
            loss_of(SmallRun(self, scenario, ops).forward())
        return set(called)

    def parts_in_use(self, op: str) -> tuple[str, ...]:
        """The ops that a fusion replaces under this model's settings."""
        request = model_request(op, self.config.model, self.device, torch.float32)
        return self.registry.op(op).parts_in_use(request.arguments)

    @functools.cached_property
    def models(self) -> "SmallModels":
        """The smallest models, on the plainest batches, that the objective takes."""
        if not self.named_objective or self._objective_takes(SmallModels(self)):
            return SmallModels(self)
        plan = RunPlan(self.config, registry=self.registry)
        # A teacher has the real model's vocabulary and context, and pairs come from the corpus.
        real, corpus = plan.config.model, plan.corpus
        if not any(part.examples and part.examples.tensors for part in corpus.parts):
            return SmallModels(self, only=real)
        layout = Batches(corpus, real, LAYOUT_SAMPLES, self.config.seed).train(1)
        small = SmallModels(self, layout=layout)
        return small if self._objective_takes(small) else SmallModels(self, real, layout)

    def _objective_takes(self, models: "SmallModels") -> bool:
        try:
            self._try_on_references(models)
        except Exception:
            return False
        return True

    def scenario(self, settings: Settings) -> "Scenario":
        """The model and batch to try a combination on.

        Each process gets one sample more than a micro-batch holds, so that the split is uneven.
        """
        batch_size = settings.get(PROCESSES, 1) * (settings.get(MICRO_BATCH, 1) + 1)
        model, packed, config = self.models.serving(settings), DOCUMENTS in settings, self.config
        plain = Scenario(model, batch_size, config.seed, documents=packed)
        return dataclasses.replace(plain, objective=config.objective, layout=self.models.layout)

    def loss_scale(self, scenario: "Scenario", dtype: torch.dtype) -> float:
        """1, or in fp16 an eighth of the scale at which the trainer would settle."""
        # The next token's gradients are alike on every batch and mask. Another loss's needn't be.
        is_steady = scenario.objective == ObjectiveConfig()

        def overflows(seen: Observation) -> bool:
            return not all(x.isfinite().all() for x in seen.values())

        def settle() -> float:
            run = SmallRun(self, scenario, self.references(dtype), loss_scale=INITIAL_LOSS_SCALE)
            for step in STEPS[:1] if is_steady else STEPS:
                while run.loss_scale > 1 and overflows(run.step(step)):
                    run.loss_scale /= 2
            return run.loss_scale / 8

        key = "scale", repr(scenario.with_dropout(0) if is_steady else scenario)
        return self.cache.get(key, settle) if dtype == torch.float16 else 1.0


class SmallModels:
    """A few small shapes of the user's model, since an implementation may decline the first.

    With `only`, combinations get that shape alone, with fewer layers and tokens. `layout` is for
    their `Scenario`.
    """

    def __init__(
        self, context: OpContext, only: ModelConfig | None = None, layout: Batch | None = None
    ) -> None:
        self.context, self.only, self.layout = context, only, layout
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
        elif self.only:
            length = min(self.length, self.only.sequence_length)
            yield dataclasses.replace(
                short, vocab_size=self.only.vocab_size, sequence_length=length
            )
            return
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
    objective: ObjectiveConfig = dataclasses.field(default_factory=ObjectiveConfig)
    # Samples of the corpus, whose documents, counted targets and further tensors the batches take.
    layout: Batch | None = dataclasses.field(default=None, repr=False, compare=False)

    def with_dropout(self, p: float) -> "Scenario":
        model = dataclasses.replace(self.model, dropout=p, attention_dropout=None)
        return dataclasses.replace(self, model=model)

    def batch(self, step: int) -> Batch:
        """The batch for a step.

        Its samples have unequal numbers of targets, which exposes a loss that averages averages.
        Each sample has three documents, whose boundaries differ between samples and between steps.
        """
        generator = torch.Generator().manual_seed(self.seed ^ step)
        shape = 2, self.batch_size, self.model.sequence_length
        tokens, targets = torch.randint(self.model.vocab_size or 1, shape, generator=generator)
        if self.layout is not None:
            rows = (step + torch.arange(self.batch_size)) % len(self.layout)
            real = _resampled(self.layout[rows], shape[2], generator)
            targets[real.targets == IGNORED_TARGET] = IGNORED_TARGET
            return real.replace(tokens=tokens, targets=targets)
        starts = torch.randint(shape[2], shape[:2], generator=generator)
        positions = torch.arange(shape[2])
        targets[0, positions % 7 > 0] = IGNORED_TARGET
        documents = (positions >= starts[..., None]).sum(0)
        return Batch(tokens, targets, documents if self.documents else None)

    def seed_step(self, step: int, device: torch.device) -> None:
        """Seed the global generators, from which `nn.Dropout` and the like draw.

        Evaluation gets another seed, so that noise which is wrongly left on in eval mode shows.
        """
        seed_generators(self.seed ^ step ^ self.training << 20, device)

    def key(self, step: Tensor) -> DropoutKey:
        return DropoutKey(2**64 - 1 - self.seed, step)  # a seed that no int64 can hold


def _resampled(batch: Batch, length: int, generator: torch.Generator) -> Batch:
    """The samples stretched or thinned to `length`, keeping the places where their parts begin."""
    parts = batch.replace(tokens=None, targets=batch.targets == IGNORED_TARGET).tensors.values()
    begins = torch.stack([x != x.roll(1, 1) for x in parts]).any(0)
    priority = begins + torch.rand(begins.shape, generator=generator)
    kept = priority.topk(min(length, begins.shape[1])).indices.sort().values
    places = kept[:, torch.arange(length) * kept.shape[1] // length]
    return batch.map(lambda x: x.gather(1, places))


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
        config = Config(
            seed=scenario.seed,
            model=scenario.model,
            adapter=context.config.adapter,
            objective=scenario.objective,
            trainer=TrainerConfig(micro_batch_size=self.switches.get(MICRO_BATCH)),
            data=context.config.data,
        )
        self.built = BuiltModel(Start(config), ops, context.registry)
        self.model, self.objective = self.built.model, self.built.objective
        self.model.train(scenario.training)
        if scenario.noisy_weights:
            add_noise(self.model, scenario.seed)
        if ops.dtype == torch.float64:
            _widen(self.objective)
        self._last_step = context.config.trainer.steps

    def batches(self, step: int) -> tuple[Batch, Batch]:
        """The step's batch, and what the objective makes of it."""
        with _disable_current_modes():  # so that these aren't taken for the model's draws
            batch = self.scenario.batch(step)
            return batch, self.built.prepared(batch, min(step, self._last_step))

    def forward(self) -> Tensor | Output:
        """The objective's loss at step 1, with no switch on."""
        batch = self.batches(1)[1].to(self.ops.device)
        return self.objective.loss(for_objective(self.model), batch, self.key(1))

    def key(self, step: int) -> DropoutKey:
        return self.scenario.key(torch.tensor(step, device=self.ops.device))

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
        strategy = switches.get(STRATEGY, "ddp") if PROCESSES in switches else None
        batches = [batch.map(Tensor.clone).to(device) for batch in self.batches(steps[0])]
        backprop = self.built.backprop.wrapped(
            compile=COMPILE in switches, strategy=strategy, sample=batches[1]
        )
        number = torch.zeros((), dtype=torch.int64, device=device)
        run: Callable[[], Observation] = partial(self._observe, backprop, batches, number)
        if GRAPHS in switches:
            run = Graphed(run, device)
            for _ in range(WARM_UP_CALLS):
                run()
        observations = []
        for step in steps:
            self._load(step, batches)
            number.fill_(step)
            scenario.seed_step(step, device)
            observations.append({name: x.cpu() for name, x in run().items()})
        return observations

    def _load(self, step: int, batches: list[Batch]) -> None:
        """Put a step's batches in place of the last, in the same tensors if they fit."""
        for index, new in enumerate(self.batches(step)):
            if new.layout == batches[index].layout:
                with _disable_current_modes():
                    batches[index].copy_(new)
            elif GRAPHS in self.switches:
                raise Declined("the objective's batches change their shape from step to step")
            else:
                batches[index] = new.map(Tensor.clone).to(self.ops.device)

    def _observe(self, backprop: Backprop, batches: list[Batch], step: Tensor) -> Observation:
        (batch, prepared), key = batches, self.scenario.key(step)
        self.model.zero_grad()
        with torch.no_grad(), autocast(self.ops.device, self.ops.dtype):
            logits = self.logits(batch, key, backprop.forward).double()
        count = torch.as_tensor(divisor_of(self.objective, prepared), dtype=torch.float64)
        loss, auxiliary, _ = backprop(prepared, key, self.loss_scale / count)
        targets = batch.targets.clamp(max=logits.shape[-1] - 1)  # a reward model's head is narrow
        losses = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        seen = {"logits": logits, "token losses": losses, "loss": loss.double()}
        seen |= {f"{AUXILIARY}{name}": x.double() for name, x in auxiliary.items()}
        in_order_of_backward = reversed(list(self.model.named_parameters()))
        return seen | observed_gradients(in_order_of_backward, self.loss_scale, torch.float64)

    def logits(
        self, batch: Batch, key: DropoutKey, forward: Callable[..., Any] | None = None
    ) -> Tensor:
        """The logits from the model, or from a `forward` that wraps it."""
        keywords = batch.keywords() | ({"key": key} if takes_key(self.model) else {})
        return logits_of((forward or self.model)(batch.tokens, **keywords), batch.tokens)


def _widen(objective: Objective) -> None:
    """Put what an objective holds in float64. A model with ops of its own keeps their precision."""
    for name, held in list(vars(objective).items()):
        if isinstance(held, Tensor) and held.is_floating_point():
            setattr(objective, name, held.double())
        elif isinstance(held, nn.Module) and not any(hasattr(x, "ops") for x in held.modules()):
            held.double()
