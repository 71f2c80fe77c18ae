"""What a run minimises: the next token's loss, or an objective of the user's."""

import inspect
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from orthotrain.batch import IGNORED_TARGET, Batch, Output, as_output, logits_of
from orthotrain.config import ObjectiveConfig
from orthotrain.config.optimizer import import_setting, is_import_path
from orthotrain.errors import UsageError
from orthotrain.masks import DropoutKey
from orthotrain.model import takes_key
from orthotrain.ops.contract import widened
from orthotrain.registry import Ops, Registry


class Objective:
    """Subclass it, and name it in `objective.name`. It is built as `cls(**objective.options)`.

    The modules and tensors among its attributes move to the run's device. They are neither trained
    nor saved.
    """

    # Whether a position's output must not depend on later tokens. A run checks that before step 1.
    causal: ClassVar[bool] = True
    # Whether the loss is the targets' negative log-likelihood, which gives bits per byte.
    is_likelihood: ClassVar[bool] = False

    def setup(self, model: nn.Module, ops: Ops) -> None:
        """Called once the model has its weights, before anything else."""

    def prepare(self, batch: Batch, step: int | None) -> Batch:
        """The batch to use in place of the corpus's, on the CPU. `step` is None in validation."""
        return batch

    def loss(self, model: nn.Module, batch: Batch, key: DropoutKey | None) -> Tensor | Output:
        """The loss, summed over the samples of one micro-batch. `key` is None in validation."""
        raise NotImplementedError

    def count(self, batch: Batch) -> Tensor | float:
        """What the sum over the whole batch is divided by."""
        return (batch.targets != IGNORED_TARGET).sum()


class NextToken(Objective):
    """Cross-entropy on the targets. A model that takes a dropout key computes it for itself."""

    is_likelihood = True
    _model_gives_loss = True

    def setup(self, model: nn.Module, ops: Ops) -> None:
        self._model_gives_loss = takes_key(model)

    def loss(self, model: nn.Module, batch: Batch, key: DropoutKey | None) -> Tensor | Output:
        if self._model_gives_loss:
            loss: Tensor | Output = model(batch.tokens, batch.targets, key=key, **batch.keywords())
            return loss
        output = as_output(model(batch.tokens, **batch.keywords()))
        logits = widened(logits_of(output, batch.tokens)).flatten(0, 1)
        summed = cross_entropy(logits, batch.targets.flatten(), reduction="sum")
        return Output(summed, output.losses, output.metrics)


def build_objective(
    config: ObjectiveConfig, model: nn.Module, ops: Ops, registry: Registry
) -> Objective:
    """The objective that `config` names, set up for `model`."""
    setting, kind = f"objective.name={config.name}", _class_named(config.name, registry)
    if not (isinstance(kind, type) and issubclass(kind, Objective)):
        raise UsageError(f"{setting} must be a subclass of orthotrain.Objective.")
    if kind.loss is Objective.loss:
        raise UsageError(f"{setting} has no loss. Define loss(self, model, batch, key).")
    try:
        inspect.signature(kind).bind(**config.options)
    except TypeError as error:
        raise UsageError(f"{setting} can't be built with objective.options: {error}.") from None
    objective = kind(**config.options)
    objective.setup(model, ops)
    for name, held in list(vars(objective).items()):
        if isinstance(held, Tensor) and not isinstance(held, nn.Parameter):
            setattr(objective, name, held.to(ops.device))
        elif isinstance(held, nn.Module):
            _hold(held, model, ops)
    return objective


def _class_named(name: str, registry: Registry) -> Any:
    if name == "next_token":
        return NextToken
    if is_import_path(name):
        return import_setting("objective.name", name)
    return registry.offered("objective", name, built_in=["next_token"])


def _hold(held: nn.Module, model: nn.Module, ops: Ops) -> None:
    """Freeze a module such as a teacher, unless it is only a part of the model that trains."""
    if set(held.modules()).isdisjoint(model.modules()):
        held.to(ops.device).eval().requires_grad_(False)


def divisor_of(objective: Objective, batch: Batch) -> Tensor | float:
    """The objective's count, or 1 for a batch in which nothing counts."""
    count = objective.count(batch)
    return count + (count == 0)
