"""Refuses, before step 1, a run, a model or an objective that would not train as it was asked."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from orthotrain.batch import IGNORED_TARGET, Batch, logits_of, loss_of
from orthotrain.config import FP8_OPS, ModelConfig
from orthotrain.data import Batches
from orthotrain.errors import UsageError
from orthotrain.masks import DropoutKey
from orthotrain.model import Attention, Block, keeps_contract, takes_key
from orthotrain.ops import BUILT_IN_OPS
from orthotrain.ops.contract import COARSE_EPSILONS
from orthotrain.optim import rehearse_update, update_ops
from orthotrain.registry import bind, named_choices
from orthotrain.registry.bound import Function
from orthotrain.system.generators import GeneratorState
from orthotrain.system.world import World
from orthotrain.training import fp8, memory
from orthotrain.training.backprop import autocast, micro_batch_sizes
from orthotrain.training.build import BuiltModel, RunPlan
from orthotrain.training.causality import WithoutDropout, lookahead, predictions_in
from orthotrain.training.dry_runs import leaving_no_trace, noting_calls, precompile
from orthotrain.training.objective import NextToken, for_objective
from orthotrain.training.unused_settings import say_what_is_unused


def check_plan(plan: RunPlan, chosen: ModelConfig, world: World) -> None:
    """What needs no model. `chosen` is the model's settings as the user gave them."""
    config, corpus, start = plan.config, plan.corpus, plan.start
    say_what_is_unused(config, corpus, plan.ops, world, plan.registry)
    start.history.refuse_other_maths(config, corpus, plan.registry)
    if start.checkpoint and start.corpus not in (None, corpus.fingerprint):
        raise UsageError(
            f"data.path={config.data.path} no longer gives the tokens that "
            f"{start.checkpoint.folder} was trained on.\nPut them back, or name the new data under "
            "another path."
        )
    if not (chosen.is_set("sequence_length") or start.corpus):
        corpus.check_default_length(config.model.sequence_length, is_context=bool(start.weights))
    memory.refuse_oversized_state(config, plan.ops.device, world)


def _drop(modules: dict[nn.Module, str], module: nn.Module, _: object) -> None:
    modules.pop(module, None)


def first_batch(built: BuiltModel, batches: Batches) -> Batch:
    """The batch of step 1. An audit or a resume prepares a batch again, and must get the same."""
    first, again = (built.prepared(batches.train(1), 1).map(torch.clone) for _ in range(2))
    if first.layout != again.layout or not all(
        x.allclose(again.tensors[name], 0, 0, equal_nan=True) for name, x in first.tensors.items()
    ):
        raise UsageError(
            f"objective.name={built.config.objective.name} prepares another batch each time for "
            "the same step, so the run couldn't be resumed.\nLet `prepare` depend on its arguments "
            "alone, and draw from the global generators, which the run seeds."
        )
    return first


class Checks:
    """Each check runs the real model on samples of the run's first batch, and leaves no trace."""

    def __init__(self, built: BuiltModel, first: Batch, world: World) -> None:
        self.built, self.world, self.registry = built, world, built.registry
        self.model, self.objective, self.ops = built.backprop.model, built.objective, built.ops
        trainer = replace(built.config.trainer, batch_size=len(first))
        self.config = replace(built.config, trainer=trainer)
        self.samples = micro_batch_sizes(trainer, world.size)[0]
        self.batch = first[: max(self.samples, 2)].to(built.device)

    def precompile(self) -> None:
        """Compile for every op call of a step and of a validation, on one micro-batch."""
        batch, backprop = self.batch[: self.samples], self.built.backprop

        def rehearse() -> None:
            with leaving_no_trace(self.model, self.ops.device, self.objective):
                backprop(batch, DropoutKey(0), 1.0)
                self.model.eval()
                backprop.evaluate(batch)
                if not self.built.to_shard:  # shards have other shapes
                    rehearse_update(self.model, self.ops, self.config.optimizer, self.registry)

        precompile(self.ops, rehearse)

    def refuse_oversized_batch(self) -> None:
        memory.refuse_oversized_batch(self.built.backprop, self.batch, self.config, self.world)

    def refuse_broken_contract(self) -> None:
        self._refuse_wrong_signature()
        self._refuse_wrong_logits()
        self._refuse_lost_documents()
        self._refuse_shared_masks()
        self._refuse_skipped_adapters()
        self._refuse_remembering_loss()
        self._refuse_unsummed_loss()

    def _refuse_wrong_signature(self) -> None:
        if not isinstance(self.objective, NextToken):
            return
        forward, form = self.model.forward, "forward(self, tokens, targets=None, *, key=None)"
        try:
            # A model that takes targets but no key would train without its ops' dropout.
            if takes_key(self.model) or hasattr(self.model, "ops"):
                inspect.signature(forward).bind("tokens", "targets", key=None)
            form += ", or as forward(self, tokens)"
            inspect.signature(forward).bind("tokens")
        except TypeError as error:
            raise UsageError(
                f"{forward.__qualname__} can't be called as the trainer calls it: {error}.\n"
                f"Define it as {form}."
            ) from None

    def _refuse_remembering_loss(self) -> None:
        """What `loss` keeps would follow the micro-batches and validations, and not be saved."""
        if isinstance(self.objective, NextToken):
            return
        one = self.batch[:1]
        with leaving_no_trace(self.model, self.ops.device, self.objective):
            # Each is taken twice, since a kernel that sums with atomics may not repeat itself.
            before = {self._loss(one), self._loss(one, remembers=True)}
            after = {self._loss(one), self._loss(one)}
        if len(before) == len(after) == 1 and before != after:
            raise UsageError(
                f"{self._author} changes itself in `loss`, which then gives another loss for the "
                "same sample. Micro-batches or a resume would alter the run.\nFor a schedule, add "
                "a tensor in prepare(batch, step). For other state, derive the class from "
                "orthotrain.Callback too, change it in on_update, and give it in state_dict."
            )

    def _refuse_lost_documents(self) -> None:
        """Under document masks, a token must not attend to the documents before its own."""
        if self.batch.documents is None:
            return
        sample = self.batch[:1]
        advice = "Add the parameter documents=None, and pass it on to ops.attention."
        try:
            with noting_calls(self.ops, self.registry) as called:
                loss = self._loss(sample)
        except TypeError as error:
            if "documents" not in str(error) and "positional argument" not in str(error):
                raise
            raise UsageError(
                f"This run has document masks, but a forward takes no `documents`: {error}.\n"
                + advice
            ) from None
        if "documents" in called.get("attention", {"documents"}):
            return
        # A model may keep them apart in its own way, as by giving each a row.
        pairs = torch.arange(sample.tokens.shape[1], device=self.ops.device)[None] // 2
        if loss == self._loss(sample.replace(documents=pairs)):
            raise UsageError(
                "This run has document masks, but they never reach ops.attention, so one document "
                f"would see another.\n{advice} An objective passes **batch.keywords() to the model."
            )

    def _refuse_wrong_logits(self) -> None:
        """PyTorch's loss would meet a target past the logits only later, on a GPU as a crash."""
        if isinstance(self.objective, NextToken) and not takes_key(self.model):
            first_ids = Batch(torch.zeros_like(self.batch.tokens[:1]), self.batch.targets[:1])
            size, needed = self._logits(first_ids).shape[2], self.config.model.vocab_size or 0
            if size < needed:
                raise UsageError(
                    f"{type(self.model).__name__} gives {size:,} logits for each token, and the "
                    f"vocabulary has {needed:,}.\nWiden its head, or use another data.tokenizer."
                )

    def _refuse_skipped_adapters(self) -> None:
        """A block that reads a weight directly would go round its adapter."""
        idle = {
            adapter: f"{path}.{name}".removesuffix("_adapter")
            for path, owner in self.model.named_modules()
            for name, adapter in owner.named_children()
            if isinstance(owner, Block | Attention) and name.endswith("_adapter")
        }
        with ExitStack() as hooks:
            for adapter in idle:
                hooks.enter_context(adapter.register_forward_pre_hook(partial(_drop, idle)))
            if idle:
                self._loss(self.batch[:1], training=False)
        for weight in idle.values():
            raise UsageError(
                f"{self._model_name} never uses the adapter of {weight}, so it wouldn't train.\n"
                "Read that weight as orthotrain.adapted(self, name), or leave its projections out "
                "of adapter.targets."
            )

    def _refuse_shared_masks(self) -> None:
        """Two places with one dropout site would drop the same elements."""
        if not isinstance(self.objective, NextToken):  # which may run the model twice on purpose
            return
        masks, inside = list[tuple[object, ...]](), list[str]()

        def note(op: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
            keys = [x for x in kwargs.values() if isinstance(x, DropoutKey) and kwargs.get("p")]
            if not inside:  # a fusion hands its key on to its parts
                masks.extend(
                    (k.site, op == "attention", *k.tensor(self.ops.device).tolist()) for k in keys
                )
            inside.extend([op] * len(keys))
            returned = function(*args, **kwargs)
            del inside[len(inside) - len(keys) :]
            return returned

        with self.ops.tap.listening(note):
            self._loss(self.batch[:1])
        for mask, uses in Counter(masks).most_common(1):
            if uses > 1:
                raise UsageError(
                    f"{self._model_name} uses dropout site {mask[0]} {uses} times in one pass, so "
                    "those places would share a mask.\nMake one orthotrain.Sites() for the whole "
                    "model, and call its next() for each place."
                )

    def _refuse_unsummed_loss(self) -> None:
        """A sum over the samples is divided by the batch's count, so a mean would be so twice."""
        one, pair = self.batch[:1], self.batch[:2]
        twice = one.map(lambda x: torch.cat((x, x)))
        loss, doubled = self._loss(one), self._loss(twice)
        if abs(loss) > 1e-6 and abs(doubled - loss) < abs(loss) / 4:
            self._refuse_mean(f"{loss:.3g} for a sample, and {doubled:.3g} for it twice")
        if self._count(one) > 0:
            self._refuse_mean_over_tokens(one, loss)
        is_random, is_split = self._draws(one), self.samples < self.config.trainer.batch_size
        if is_split and len(pair) == 2 and not is_random:
            together, *apart = (self._loss(x, training=False) for x in (pair, one, pair[1:]))
            if abs(together - sum(apart)) > 0.05 * sum(map(abs, apart)) + 1e-3 * self._count(pair):
                raise UsageError(
                    f"{self._author} mixes the samples of a batch, so micro-batches or processes "
                    f"would change it: two gave {together:.3g} together, and {sum(apart):.3g} "
                    "apart.\nKeep what belongs together in one sample, or don't split the batch."
                )

    def _refuse_mean_over_tokens(self, sample: Batch, loss: float) -> None:
        """If the count adds up over a sample's positions, the loss must too."""
        length = sample.tokens.shape[1]
        counted = (sample.targets != IGNORED_TARGET).cumsum(1)
        if counted.max() < 4 or sample.further:
            return
        quarters = (counted - 1) * 4 // counted.max()
        hidden = [sample.targets.masked_fill(quarters != n, IGNORED_TARGET) for n in range(4)]
        parts = [sample.replace(targets=targets) for targets in hidden]
        if sum(map(self._count, parts)) != self._count(sample):
            return
        sizes = quarters.clamp(min=0).flatten().bincount().tolist()
        pieces = {name: x.split(sizes, 1) for name, x in sample.tensors.items()}
        cuts = [Batch(**{name: x[n] for name, x in pieces.items()}) for n in range(4)]
        masked = list(map(self._loss, parts))
        try:
            alone = list(map(self._loss, cuts))
        except (RuntimeError, AssertionError, ValueError):  # it takes only samples of one length
            alone = masked
        if abs(sum(masked)) < 2 * abs(loss):  # it skips ignored targets, but may divide by all
            is_mean = abs(alone[0]) > 2 * abs(masked[0])
        else:  # it is a mean, or a sum that ignores the targets, as distillation may
            is_mean = abs(sum(alone)) > 2.5 * abs(loss)
        if is_mean and abs(loss) > 1e-6:
            quartered = f"{sum(alone):.3g} for their quarters together"
            self._refuse_mean(f"{loss:.3g} for {length} tokens, and {quartered}")

    def _refuse_mean(self, evidence: str) -> None:
        raise UsageError(
            f"{self._author} returns a mean loss, where the trainer needs a sum: it gave "
            f"{evidence}.\nReturn ops.loss(hidden, weight, targets), or use cross_entropy with "
            'reduction="sum". An objective\'s `count` says what the sum is divided by.'
        )

    def refuse_lookahead(self) -> None:
        """A model that sees the tokens that it should predict gets a splendid, worthless loss."""
        if not self.objective.causal or keeps_contract(self.model):
            return
        moved, dtype = self._lookahead(), self.ops.dtype
        if moved and dtype != torch.float32:  # a router's shapes follow its tokens, so it rounds
            plugins, shape = self.config.plugins, self.config.model
            ops = bind(model=shape, device=self.ops.device, plugins=plugins, registry=self.registry)
            model = self.built.copy_of_model(ops)
            if model or not hasattr(self.model, "ops"):
                in_fp32 = copy.copy(self)
                in_fp32.model, in_fp32.ops = model or self.model, ops
                moved, dtype = in_fp32._lookahead(), torch.float32
        # In FP8, later tokens may change a tensor's scale, and so how its least values round.
        in_fp8 = dtype != torch.float32 and "fp8" in self.ops.names.values()
        if moved > (COARSE_EPSILONS["fp8"] if in_fp8 else torch.finfo(dtype).eps) ** 0.5 / 4:
            self._refuse_unseeded_draws(moved)
            raise UsageError(
                f"{self._model_name} is not causal: it can see ahead. Other tokens after a "
                f"position moved its logits by {moved:.2%}, so it would learn to copy its targets."
                "\nLet each position use only itself and earlier ones, or set `causal = False` on "
                "an objective that needs to see ahead."
            )

    def _refuse_unseeded_draws(self, moved: float) -> None:
        """Logits that also move with no change of tokens are no sign of seeing ahead."""
        for training in True, False:
            one, other = (self._logits(self.batch[:1], training=training).float() for _ in range(2))
            if (one - other).nan_to_num(0).norm() > moved / 1000 * one.nan_to_num(0, 0, 0).norm():
                raise UsageError(
                    f"{self._model_name} gives other logits each time for the same tokens and "
                    "seed, so the run couldn't be repeated or resumed.\nDraw from the global "
                    "generator of PyTorch, NumPy or Python, and not from a new, unseeded one."
                )

    def _lookahead(self) -> float:
        sample, vocabulary = self.batch[:1], self.config.model.vocab_size or 1
        length, noise = sample.tokens.shape[1], torch.Generator().manual_seed(0)
        if sample.documents is not None:
            sample = sample.replace(documents=torch.zeros_like(sample.documents))
        cuts = 1, length // 2, length // 2 + 1, length - 1
        # A gate that starts at zero would hide a leak until training opens it.
        closed = [p.detach() for p in self.model.parameters() if not p.any()]
        try:
            for gate in closed:
                gate.copy_(0.1 * torch.randn(gate.shape, generator=noise))
            ways: list[Callable[[Batch], Tensor]]
            ways = [partial(self._logits, training=training) for training in (True, False)]
            if isinstance(self.objective, NextToken) and takes_key(self.model):
                ways.append(self._predictions_in_loss)
            with WithoutDropout():
                return max(lookahead(predict, sample, vocabulary, cuts) for predict in ways)
        finally:
            for gate in closed:
                gate.zero_()

    def _predictions_in_loss(self, batch: Batch) -> Tensor:
        found = predictions_in(partial(self._loss, batch), batch.targets, self.ops)
        return self._logits(batch) if found is None else found

    def refuse_uncalled_ops(self) -> None:
        """An implementation that was named must run, or the result would credit it with the run."""
        config, registry = self.config, self.registry
        if config.trainer.precision == "fp8":
            with noting_calls(self.ops, registry) as called:
                self._loss(self.batch[: self.samples])
            if "fp8" not in (self.ops.names[op] for op in called):
                ops = ", ".join(f"ops.{op}" for op in FP8_OPS)
                raise fp8.declined(f"{self._model_name} leaves it nothing to do in {ops}")
        uncalled = {
            op: name
            for op, name in named_choices(config.ops, registry).items()
            # A built-in op's baseline is plain PyTorch, which is what a model without it runs.
            if not (op in BUILT_IN_OPS and name == BUILT_IN_OPS[op].baseline)
            if op not in update_ops(config.optimizer, registry)
            if op != "dropout" or config.model.dropout  # a sweep over both settings may reach p=0
        }
        with noting_calls(self.ops, registry) as called:
            for training in True, False:
                if uncalled.keys() - called.keys():
                    self._loss(self.batch[: self.samples], training=training)
        for op in (op for op in uncalled if op not in called):
            caller = f"with these settings, model._target_={config.model._target_}"
            if registry.op(op).writes:
                caller = f"optimizer.name={config.optimizer.name}"
            raise UsageError(
                f"ops.{op}={uncalled[op]} would never run: {caller} never calls ops.{op}.\n"
                f"Use ops.{op}=auto."
            )

    @torch.no_grad()
    def _loss(self, batch: Batch, *, training: bool = True, remembers: bool = False) -> float:
        device, key = self.ops.device, DropoutKey(0) if training else None
        restored = () if remembers else (self.objective,)
        with leaving_no_trace(self.model, device, *restored), autocast(device, self.ops.dtype):
            model = for_objective(self.model.train(training))
            return float(loss_of(self.objective.loss(model, batch, key)))

    @torch.no_grad()
    def _logits(self, batch: Batch, *, training: bool = False) -> Tensor:
        device, model = self.ops.device, self.model
        key = {"key": DropoutKey(0)} if takes_key(model) else {}
        with leaving_no_trace(model, device), autocast(device, self.ops.dtype):
            returned = model.train(training)(batch.tokens, **key, **batch.keywords())
        return logits_of(returned, batch.tokens)

    @torch.no_grad()
    def _draws(self, batch: Batch) -> bool:
        """Whether the loss is random even in eval mode."""
        device = self.ops.device
        with leaving_no_trace(self.model, device, self.objective), autocast(device, self.ops.dtype):
            before = GeneratorState(device)
            self.objective.loss(for_objective(self.model.eval()), batch, None)
            return bool(before.drawn_since())

    def _count(self, batch: Batch) -> float:
        count = self.objective.count(batch)
        if not (isinstance(count, Real) or (isinstance(count, Tensor) and count.ndim == 0)):
            raise UsageError(f"{self._author} must count a batch as one number, not {count!r}.")
        if count < 0:
            raise UsageError(f"{self._author} counts {count:g}, and a count can't be negative.")
        return float(count)

    @property
    def _model_name(self) -> str:
        shape = self.config.model
        return " with ".join(f"{k}={path}" for k, path in shape.own_classes.items()) or "The model"

    @property
    def _author(self) -> str:
        """Whoever computes the loss."""
        is_the_models = isinstance(self.objective, NextToken)
        return self._model_name if is_the_models else f"objective.name={self.config.objective.name}"
