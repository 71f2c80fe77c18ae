"""The two halves of building a run: its plan, which allocates no weights, and then its model."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from orthotrain.batch import Batch, checked_batch
from orthotrain.config import Config, ObjectiveConfig, TrainerConfig
from orthotrain.data import Batches, load_corpus
from orthotrain.errors import UsageError
from orthotrain.model.contract import placed, unfilled_model
from orthotrain.model.transforms import transformed, transforming_plugins
from orthotrain.optim import freeze
from orthotrain.registry import Ops, Registry, bind, default_registry, named_choices
from orthotrain.registry.implementations import BUILT_IN_PACKAGE
from orthotrain.runs.branches import with_trunk_settings
from orthotrain.runs.sources import WeightSource, config_of, open_source
from orthotrain.runs.start import Start, first_start, start_from, with_source_shape
from orthotrain.system.caches import caching_in
from orthotrain.system.devices import choose_device, choose_dtype
from orthotrain.system.generators import restoring_generators, seed_step, seeded
from orthotrain.system.lazy_tensors import LazyTensors
from orthotrain.system.unfilled import (
    convert,
    fill_aliases,
    fill_unless_sharding,
    filling_later,
    filling_on_use,
    keep_on_host,
    load_weights,
    stand_in,
)
from orthotrain.training.backprop import Backprop
from orthotrain.training.fp8 import refuse_unavailable
from orthotrain.training.frozen_base import Base, base_of, frozen_weights, narrow
from orthotrain.training.memory import capacity
from orthotrain.training.objective import Objective, held_modules, objective_class, set_up
from orthotrain.training.speed import named_range


class RunPlan:
    """A run short of its model: the completed `config`, its `ops`, its corpus and its batches.

    Without a `start` it is a new run's, to study. `init_from` then gives its shape and its
    defaults, and is unset in `config`, as `resume` is. A `model` that has ops keeps them.
    """

    def __init__(
        self,
        config: Config,
        *,
        registry: Registry | None = None,
        start: Start | None = None,
        device: torch.device | None = None,
        model: nn.Module | None = None,
    ) -> None:
        if start is None:
            config.check()
            config = replace(with_trunk_settings(config), resume=None, branch_from=None)
            start = Start(with_source_shape(config))
        asked, self.registry = start.config, registry or default_registry()
        device = device or choose_device(asked.trainer.device)
        with caching_in(asked.data.cache_dir):
            # Ops are refused before the corpus is read, which may take minutes.
            self.ops = bind_ops(asked, device, self.registry, model)
            self.corpus = load_corpus(
                asked.data, start.tokenizer, resuming=start.corpus, registry=self.registry
            )
            # The corpus completes the config: it has a vocabulary, and may bring document masks.
            self.config = config = start.config_for(self.corpus)
            grew = config.model.sequence_length > asked.model.sequence_length
            if grew or self.ops.documents != config.data.document_masks:
                self.ops = bind_ops(config, device, self.registry, model)
        self.start, self.memory_bytes = replace(start, config=config), capacity(device)

    @cached_property
    def batches(self) -> Batches:
        config, so_far = self.config, self.start.result
        size, after = config.trainer.batch_size, (so_far.branch_step, so_far.branch_sample)
        return Batches(self.corpus, config.model, size, config.data_seed, after=after)

    def batch(self, step: int) -> Batch:
        """The corpus's batch for `step`, counted from 1."""
        return self.batches.train(step)


def bind_ops(
    config: Config, device: torch.device, registry: Registry, model: nn.Module | None = None
) -> Ops:
    """The implementation of each op that the config chooses, or those that `model` has."""
    dtype = choose_dtype(config.trainer.activations, device)
    if config.trainer.precision == "fp8":
        refuse_unavailable(config, device, registry)
    if isinstance(own := getattr(model, "ops", None), Ops):
        own.require(named_choices(config.op_choices, registry), device, dtype)
        return own
    return bind(
        config.op_choices,
        model=config.model,
        device=device,
        dtype=dtype,
        plugins=config.plugins,
        registry=registry,
        wrap=named_range if config.trainer.profile else None,
        own_masks=config.trainer.own_masks,
        documents=config.data.document_masks,
    )


class BuiltModel:
    """A model with its weights and its objective, which is enough to evaluate it or to gate it.

    `start.config` must have its vocabulary. `model` stands in for the one that it describes.
    One that is `to_shard` stays unfilled, as do its objective's models, and runs on stand-ins.
    """

    def __init__(
        self,
        start: Start,
        ops: Ops,
        registry: Registry,
        model: nn.Module | None = None,
        *,
        training: bool = False,
        to_shard: bool = False,
    ) -> None:
        config, unfilled = start.config, list[nn.Module]()
        self.config, self.ops, self.device, self.registry = config, ops, ops.device, registry
        self.is_given, self.to_shard = model is not None, to_shard
        with (
            caching_in(config.data.cache_dir),
            restoring_generators(ops.device),
            filling_later(kept=unfilled, for_shards=to_shard),
        ):
            # An objective may copy the model as its reference, so it always gets the first weights.
            kind, first = objective_class(config.objective, registry), start
            if start.checkpoint and kind.setup is not Objective.setup and kind.reads_first_weights:
                first = first_start(config, registry)
            model, self.transforms, self.base = _with_weights(model, first, config, ops, registry)
            model = model if model.training == training else model.train(training)
            seed_step(config.seed, 0, "objective", ops.device)  # it may draw weights of its own
            with filling_on_use() if to_shard else nullcontext():
                self.objective = set_up(kind(**config.objective.options), model, ops)
            fill_aliases([model, *tree_leaves(vars(self.objective))])
            if first is not start and start.weights:
                start.load(start.weights(), model)
            unfilled += [model, *held_modules(self.objective, model)] if to_shard else []
        size = config.trainer.micro_batch_size
        self.backprop = Backprop(model, ops.dtype, objective=self.objective, micro_batch_size=size)
        self._sample: Batch | None = None
        if to_shard:
            stand_in(self.backprop.sharded_part())

    def narrow_stand_ins(self, sample: Batch) -> None:
        """Give each the dtype in which FSDP will gather its weight, so that no pass keeps casts."""
        root, self._sample = self.backprop.sharded_part(), sample
        stand_in(root, self.backprop.weight_uses(root, sample).narrow, self.ops.dtype)

    @property
    def model(self) -> nn.Module:
        return self.backprop.model

    def prepared(self, batch: Batch, step: int | None) -> Batch:
        """A batch of the corpus as the objective wants it. `step` is None in validation."""
        if type(self.objective).prepare is Objective.prepare:
            return batch
        with seeded(self.config.seed, step or 0, "prepare", self.device):
            batch = self.objective.prepare(batch if step else batch.without_blanks(), step)
        return self.checked(batch)

    def checked(self, batch: Batch) -> Batch:
        vocabulary, are_ids = self.config.model.vocab_size, self.objective.is_likelihood
        return checked_batch(batch, vocabulary, targets_are_ids=are_ids)

    def copy_of_model(self, ops: Ops, weights: dict[str, Tensor] | None = None) -> nn.Module | None:
        """The model again, on other ops. One that was given can't be built a second time."""
        if self.is_given:
            return None
        saved = LazyTensors.of(weights or self.backprop.model.state_dict())
        start = Start(self.config, weights=lambda: saved, transforms=self.transforms, is_new=False)
        unfilled, on_stand_ins = list[nn.Module](), self.to_shard and not weights
        with filling_later(kept=unfilled, for_shards=on_stand_ins):
            unfilled.append(model := _with_weights(None, start, self.config, ops, self.registry)[0])
        stand_in(model)
        return model

    def twin(self) -> "BuiltModel":
        """Another model and objective, for a check that changes them."""
        model = copy.deepcopy(self.backprop.model) if self.is_given else None
        start = Start(replace(self.config, resume=None, init_from=None), is_new=not self.is_given)
        ops = bind_ops(self.config, self.device, self.registry, model)
        twin = BuiltModel(start, ops, self.registry, model, to_shard=self.to_shard)
        if self._sample is not None:
            twin.narrow_stand_ins(self._sample)
        return twin


def _with_weights(
    model: nn.Module | None, start: Start, config: Config, ops: Ops, registry: Registry
) -> tuple[nn.Module, list[str], Base | None]:
    """The model with its first weights, the plugins that have transformed it, and its base.

    The weights are filled last, once it is known where each comes from and what dtype it needs.
    """
    has_adapter, base = config.adapter.rank is not None, None
    dtypes = {} if model is None else {name: x.dtype for name, x in model.named_parameters()}
    if model is None:
        model = unfilled_model(config.model, ops, config.seed)
        keep_on_host(model)
    # A base may fit the device only once it is narrowed.
    place = partial(placed, ops=ops, device=torch.device("cpu") if has_adapter else ops.device)

    def transform(model: nn.Module, plugins: Sequence[str]) -> tuple[nn.Module, list[str]]:
        if any(x.name in plugins and x.package != BUILT_IN_PACKAGE for x in registry.plugins):
            fill_unless_sharding(model)  # its compiled code may read a weight by its address
        with filling_on_use():
            model, changed = transformed(model, plugins, config, ops, registry)
        fill_aliases([model])
        return place(model), changed

    model, done = place(model), list[str]()
    weights = start.weights() if start.weights else LazyTensors({})
    if start.transforms:  # the weights fit only the transformed model, which starts from them
        shapes = {name: x.shape for name, x in model.state_dict(keep_vars=True).items()}
        fitting = [name for name in weights if shapes.get(name) == weights.described(name)[0]]
        load_weights(model, LazyTensors({name: weights.readers[name] for name in fitting}))
        model, done = transform(model, start.transforms)
    if start.weights:
        start.load(weights, model)
    others = [name for name in transforming_plugins(registry) if name not in start.transforms]
    model, more = transform(model, others if start.is_new else [])
    if has_adapter:
        if not frozen_weights(model):
            raise UsageError(
                f"adapter.rank={config.adapter.rank} can't be added to a run that began without "
                "an adapter, or without a plugin that has one.\nStart a new run, with init_from."
            )
        freeze(model, config.optimizer)  # its groups may unfreeze a part of the base
        base = base_of(model, start, weights)
        dtypes = {name: weights.described(name)[1] for name in weights} or dtypes
        narrow(model, dtypes or dict.fromkeys(frozen_weights(model), ops.dtype), ops.dtype)
        for weight in model.parameters():
            convert(weight, ops.device, weight.dtype)
        model.to(ops.device)
    elif start.is_frozen:
        dtypes = {name: weights.described(name)[1] for name in weights}
        narrow(model.requires_grad_(False), dtypes, ops.dtype)
    fill_unless_sharding(model)
    return model, done + more, base


def load_model(
    folder: str | Path,
    *,
    best: bool = False,
    device: str = "cpu",
    precision: str = "auto",
    trust_code: bool = False,
) -> nn.Module:
    """The model of a run, a checkpoint or a Hugging Face source, with its weights, in eval mode.

    A run gives its newest checkpoint, or its `best`. The ops are chosen for `device`, so name the
    device here rather than moving the model afterwards. `trust_code` imports the classes that
    the run names, even if they may have come with it.
    """
    source = open_source(folder, best=best, trust_code=trust_code)
    where = TrainerConfig(device=str(device), precision=precision)
    return session_of(source, replace(config_of(source), trainer=where)).model


def session_of(source: WeightSource, config: Config, *, frozen: bool = False) -> BuiltModel:
    """A source's model to evaluate, where and in the precision that `config.trainer` says.

    Its objective is the next token, and every op is left at auto. What the run named may not be
    installed here, and no implementation changes the maths.
    """
    if config.trainer.precision == "fp8":
        raise UsageError(
            "The precision fp8 is only for training, and leaves ordinary weights.\nUse auto."
        )
    config = replace(config, ops={}, objective=ObjectiveConfig(), resume=None, init_from=None)
    ops = bind_ops(config, choose_device(config.trainer.device), registry := default_registry())
    return BuiltModel(replace(start_from(source, config), is_frozen=frozen), ops, registry)
