"""What a run minimises: the next token's loss, or an objective of the user's."""

import inspect
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from orthotrain.batch import IGNORED_TARGET, Batch, Output, as_output, logits_of
from orthotrain.config import ObjectiveConfig
from orthotrain.config.import_paths import import_setting, is_import_path
from orthotrain.errors import UsageError
from orthotrain.masks import DropoutKey
from orthotrain.model import takes_key
from orthotrain.ops.loss import summed_loss
from orthotrain.registry import Ops, Registry
from orthotrain.tokenizer import Tokenizer
from orthotrain.training.callbacks import Callback, check_signatures, stray_events


class Objective:
    """Subclass it, and name it in `objective.name`. It is built as `cls(**objective.options)`.

    The modules and tensors among its attributes move to the run's device. They are neither trained
    nor saved. One that has state to keep is also a `Callback`, and changes it in those events.
    """

    # Whether a position's output must not depend on later tokens. A run checks that before step 1.
    causal: ClassVar[bool] = True
    # Whether the loss is the targets' negative log-likelihood, which gives bits per byte.
    is_likelihood: ClassVar[bool] = False
    # Whether `setup` uses the model's values. A resume then needs those that the run began with.
    reads_first_weights: ClassVar[bool] = True

    def setup(self, model: nn.Module, ops: Ops) -> None:
        """Called with the weights that the run began with, on a resume too."""

    def check_data(self, batch: Batch, tokenizer: Tokenizer) -> None:
        """Raise `UsageError` if the run's data, of which this is the first batch, doesn't suit."""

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
    """Cross-entropy on the targets, which a model that takes a dropout key computes for itself."""

    is_likelihood = True

    def check_data(self, batch: Batch, tokenizer: Tokenizer) -> None:
        for name in batch.further:
            raise UsageError(
                f"The data gives each token a `{name}`, which objective.name=next_token would "
                "ignore.\nName the objective that reads it, such as dpo for pairs."
            )

    def loss(self, model: nn.Module, batch: Batch, key: DropoutKey | None) -> Tensor | Output:
        loss: Tensor | Output = model(batch.tokens, batch.targets, key=key, **batch.keywords())
        return loss


class _TakingKey:
    """A module from tokens to logits, which can also be called as `Decoder` is, with `key=`."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if "key" not in keywords:
            return self._module(*args, **keywords)
        tokens, targets = (*args, keywords.pop("targets", None))[:2]
        del keywords["key"]
        output = as_output(self._module(tokens, **keywords))
        logits = logits_of(output, tokens)
        if targets is None:
            return logits
        return Output(summed_loss(logits, targets), output.losses, output.metrics)


def for_objective(model: nn.Module) -> Any:
    """The model as an objective gets it, so that one objective serves any model."""
    return model if takes_key(model) else _TakingKey(model)


def objective_class(config: ObjectiveConfig, registry: Registry) -> type[Objective]:
    setting, kind = f"objective.name={config.name}", _class_named(config.name, registry)
    if not (isinstance(kind, type) and issubclass(kind, Objective)):
        raise UsageError(f"{setting} must be a subclass of orthotrain.Objective.")
    if kind.loss is Objective.loss:
        raise UsageError(f"{setting} has no loss. Define loss(self, model, batch, key).")
    try:
        inspect.signature(kind).bind(**config.options)
    except TypeError as error:
        raise UsageError(f"{setting} can't be built with objective.options: {error}.") from None
    return kind


def set_up(objective: Objective, model: nn.Module, ops: Ops) -> Objective:
    """Show the objective its model, and then move and freeze what it holds."""
    check_signatures(objective, Objective)
    _refuse_unheard_events(objective)
    objective.setup(model, ops)
    for name, held in list(vars(objective).items()):
        if isinstance(held, Tensor) and not isinstance(held, nn.Parameter):
            setattr(objective, name, held.to(ops.device))
    for module in held_modules(objective, model):
        module.to(ops.device).eval().requires_grad_(False)
    own = set(model.parameters())
    for x in tree_leaves(vars(objective)):
        if isinstance(x, nn.Parameter) and x.requires_grad and x not in own:
            raise UsageError(
                f"{type(objective).__name__} holds a parameter, which would be neither trained "
                "nor saved.\nPut it in the model."
            )
    return objective


def _refuse_unheard_events(objective: Objective) -> None:
    unheard = stray_events(objective, Objective)
    if hasattr(objective, "state_dict") and not isinstance(objective, nn.Module):
        unheard.append("state_dict")
    if unheard and not isinstance(objective, Callback):
        raise UsageError(
            f"{type(objective).__name__}.{unheard[0]} would never be called.\n"
            "Derive the class from orthotrain.Callback too."
        )


def held_modules(objective: Objective, model: nn.Module) -> list[nn.Module]:
    """Its modules, such as a teacher, in any lists and dicts. Parts of `model` don't count."""
    modules = (x for x in tree_leaves(vars(objective)) if isinstance(x, nn.Module))
    return [x for x in modules if set(x.modules()).isdisjoint(model.modules())]


def _class_named(name: str, registry: Registry) -> Any:
    if name == "next_token":
        return NextToken
    if is_import_path(name):
        return import_setting("objective.name", name)
    return registry.offered("objective", name, built_in=["next_token"])


def divisor_of(objective: Objective, batch: Batch) -> Tensor | float:
    """The objective's count, or 1 for a batch in which nothing counts."""
    count = objective.count(batch)
    return count + (count == 0)
