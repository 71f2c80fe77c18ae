"""Any `torch.optim.Optimizer` as an update rule, and the settings that it is built with."""

import copy
import inspect
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from orthotrain.config import OptimizerConfig, no_effect
from orthotrain.config.optimizer import is_non_negative
from orthotrain.errors import UsageError, one_line
from orthotrain.optim.groups import Group
from orthotrain.optim.rules import Update, UpdateRule, missing_state_error
from orthotrain.optim.state_dicts import pack, unpack
from orthotrain.registry import Ops
from orthotrain.system.sharding import assign, gathered, is_sharded, local, sharded_like

log = logging.getLogger(__name__)


# PyTorch's classes that treat each element alone, and so give the same result on shards.
ELEMENTWISE = [
    getattr(torch.optim, name)
    for name in ("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop")
] + [torch.optim.ASGD, torch.optim.Rprop, torch.optim.SGD]
# The entries of a parameter group that belong to this attempt and its device, not to the run.
UNSAVED_GROUP_KEYS = "params", "lr", "capturable"


class WrappedOptimizer(UpdateRule):
    """Gives the class unscaled, clipped gradients, and doesn't call it for a skipped step.

    Under FSDP, a class that isn't elementwise works on whole copies, which every rank keeps.
    """

    writes_copies = False

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        groups: Mapping[str, Group],
        ops: Ops,
        name: str,
        kind: type[Optimizer],
        keywords: Mapping[str, Any],
    ) -> None:
        super().__init__(parameters, groups, ops)
        self.name, self.kind, self.keywords = name, kind, dict(keywords)

        # A subclass may keep Python state, so `capturable` counts only in the class's own __init__.
        # It is set whether or not graphs are on, so that turning them off changes no bit.
        takes_capturable = (
            "__init__" in vars(kind) and "capturable" in inspect.signature(kind).parameters
        )
        if takes_capturable and ops.device.type == "cuda":
            self.keywords.setdefault("capturable", True)
        if not (takes_capturable and self.keywords.get("capturable")):
            self.obstacle = f"optimizer.name={name} has no capturable=True"
        elif ops.dtype == torch.float16:
            self.obstacle = f"in fp16, optimizer.name={name} must wait to see if a step overflowed"

        sharded = list(map(is_sharded, parameters.values()))  # PyTorch's kernels take no mixture
        self._gathers = any(sharded) and not (kind in ELEMENTWISE and all(sharded))
        if self._gathers:
            log.info("%s may need whole tensors, so each rank keeps its weights and state.", name)
        if issubclass(kind, torch.optim.Rprop):
            no_effect("optimizer.schedule", f"{name} reads the rate only at step 1")
        if kind.__module__.startswith("torch.optim"):
            self._try_a_step()
        self._weights = self._whole_weights() if self._gathers else parameters
        self.optimizer = self._build(self._weights)
        settings = set(keywords_of(kind)) - set(UNSAVED_GROUP_KEYS)
        self._settings = [
            {key: copy.deepcopy(x) for key, x in entry.items() if key in settings}
            for entry in self.optimizer.param_groups
        ]
        # The names in each of its groups, which a class is free to split further.
        names = {id(weight): one for one, weight in self._weights.items()}
        self._members = [[names[id(x)] for x in y["params"]] for y in self.optimizer.param_groups]
        self._order = [one for members in self._members for one in members]
        # A schedule-free optimizer trains at one point, and is evaluated at an average.
        self.has_modes = all(callable(getattr(self.optimizer, x, None)) for x in ("train", "eval"))
        self.set_mode("train")
        self.state()  # fail now, not at the first save, if the state can't be checkpointed

    def step(self, update: Update) -> None:
        # Reading `skip` waits for a GPU. Only fp16 needs that: in other dtypes, gradients that
        # aren't finite end the run before anything is saved.
        checks_skip = self.ops.dtype == torch.float16 or self.ops.device.type == "cpu"
        if checks_skip and update.skip:
            return
        optimizer, weights = self.optimizer, self._weights
        if update.rehearsal:
            if "ops" not in keywords_of(self.kind):
                return  # it calls no op, so an audit has nothing to see
            weights = self._whole_weights()
            optimizer = self._build(weights)
            optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))

        gradients, uses_copies = self.gradients(), weights is not self.parameters
        for name, gradient in gradients.items() if uses_copies else ():
            weights[name].copy_(gathered(self.parameters[name]))  # a listener may have changed it
            weights[name].grad = gradients[name] = gathered(gradient)
        if gradients:
            torch._foreach_div_([local(x) for x in gradients.values()], update.divisor)
        on_device = self.keywords.get("capturable")
        for entry, members in zip(optimizer.param_groups, self._members, strict=True):
            group = self.groups[members[0]] if members else Group(1, 0)
            entry["lr"] = update.lr_of(group) if on_device else update.rate * group.lr_scale
        optimizer.step()
        for name in gradients if uses_copies and not update.rehearsal else ():
            assign(self.parameters[name], weights[name])
            weights[name].grad = None

    @torch.no_grad()
    def set_mode(self, mode: str) -> None:
        if not self.has_modes:
            return
        copies = self._weights if self._gathers else {}
        for name, weight in copies.items():
            weight.copy_(gathered(self.parameters[name]))
        getattr(self.optimizer, mode)()
        for name, weight in copies.items():
            assign(self.parameters[name], weight)

    def state(self) -> dict[str, Tensor]:
        """The class's `state_dict`, with the parameters' names in place of their numbers."""
        saved = self.optimizer.state_dict()
        state = {self._order[x] if type(x) is int else x: own for x, own in saved["state"].items()}
        groups = [
            {key: x for key, x in entry.items() if key not in UNSAVED_GROUP_KEYS}
            | {"params": members}
            for entry, members in zip(saved["param_groups"], self._members, strict=True)
        ]
        return pack(saved | {"state": state, "param_groups": groups}, self.ops.device)

    def apply_settings(self) -> None:
        for entry, settings in zip(self.optimizer.param_groups, self._settings, strict=True):
            entry.update(settings)

    def load_state(self, saved: Mapping[str, Tensor]) -> None:
        def shard(path: str, x: Tensor) -> Tensor:
            kind, name, *_ = *path.split("/"), ""
            is_of_weight = kind == "state" and name in self._weights
            return sharded_like(self._weights[name], x) if is_of_weight else x

        tree = unpack(saved, self.ops.device, shard)
        numbers = {name: index for index, name in enumerate(self._order)}
        then = [entry["params"] for entry in tree["param_groups"]]
        if then != self._members:
            known = {name for members in then for name in members}
            raise missing_state_error(
                next((x for x in self._order if x not in known), "the same parameter groups")
            )
        state = {numbers.get(name, name): own for name, own in tree["state"].items()}
        groups = [
            entry | {key: current[key] for key in UNSAVED_GROUP_KEYS if key in current}
            for entry, current in zip(
                tree["param_groups"], self.optimizer.state_dict()["param_groups"], strict=True
            )
        ]
        self.optimizer.load_state_dict(tree | {"state": state, "param_groups": groups})
        # PyTorch has cast each tensor to its parameter's dtype and device, and rebuilt each
        # container, which would alter later steps. Put the saved values back, except "step".
        if self.kind.state_dict is Optimizer.state_dict:
            for name in tree["state"].keys() & numbers.keys():
                own = {key: x for key, x in tree["state"][name].items() if key != "step"}
                self.optimizer.state[self._weights[name]].update(own)

    @torch.no_grad()
    def _try_a_step(self) -> None:
        """PyTorch's classes find out only in `step` that some of their options can't work."""
        weight = torch.zeros(2, 2, device=self.ops.device, requires_grad=True)
        weight.grad = torch.ones_like(weight)
        optimizer = self._build({next(iter(self.parameters)): weight})
        with self._blaming_the_options("take a step"):
            optimizer.step()

    @contextmanager
    def _blaming_the_options(self, action: str) -> Iterator[None]:
        try:
            yield
        except (AssertionError, IndexError, TypeError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"optimizer.name={self.name} can't {action} with {self.keywords}: "
                f"{one_line(error)}\nCheck optimizer.options."
            ) from error

    def _whole_weights(self) -> dict[str, Tensor]:
        return {name: gathered(p).requires_grad_() for name, p in self.parameters.items()}

    def _build(self, weights: Mapping[str, Tensor]) -> Optimizer:
        takes = keywords_of(self.kind)
        alike: dict[Group, list[Tensor]] = {}
        for name, weight in weights.items():
            alike.setdefault(self.groups[name], []).append(weight)
        entries = [
            {"params": members}
            | {"lr": self.keywords["lr"] * group.lr_scale}
            | ({"weight_decay": group.weight_decay} if "weight_decay" in takes else {})
            for group, members in alike.items()
        ]
        given: Any = self.keywords | ({"ops": self.ops} if "ops" in takes else {})
        with self._blaming_the_options("be built"):
            optimizer = self.kind(entries, **given)
        # PyTorch would warn of each uncaptured step, such as those that come before the capture.
        optimizer._warned_capturable_if_run_uncaptured = True
        return optimizer


# The keywords that classes have in common, and the settings that supply each.
SHARED = {"betas": ("beta1", "beta2"), "eps": ("eps",), "weight_decay": ("weight_decay",)}


def keywords_of(kind: type) -> dict[str, Any]:
    """A class's keywords with their defaults, and its bases' too where it hands `**kwargs` on."""
    found: dict[str, Any] = {}
    for base in (base for base in kind.__mro__ if "__init__" in vars(base)):
        _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        named = [x for x in parameters[1:] if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        found = {x.name: x.default for x in named} | found
        if not any(x.kind == x.VAR_KEYWORD for x in parameters):
            break
    return {name: default for name, default in found.items() if name != "defaults"}


def refuse_unknown_options(config: OptimizerConfig, known: Collection[str]) -> None:
    for name in config.options:
        if name not in known:
            settings = {"lr": ("lr",), **SHARED}.get(name, ())
            advice = f"Its options are {', '.join(known)}" if known else "It has none"
            if settings:
                advice = "Use " + " and ".join(f"optimizer.{one}" for one in settings)
            raise UsageError(
                f"optimizer.options.{name} is not an option of optimizer.name={config.name}.\n"
                f"{advice}."
            )


def shared_keywords(kind: type, config: OptimizerConfig) -> dict[str, Any]:
    """`betas` and `eps` from the settings, if the class takes them in AdamW's form.

    A setting that isn't at its default is refused if the class can't take it, or if an option
    stands in for it.
    """
    defaults, empty = keywords_of(kind), inspect.Parameter.empty
    betas = defaults.get("betas")
    takes = {
        "betas": betas is empty or (isinstance(betas, list | tuple) and len(betas) == 2),
        "eps": defaults.get("eps") is empty or is_non_negative(defaults.get("eps")),
    }
    values = {"betas": (config.beta1, config.beta2), "eps": config.eps}
    for keyword in values:
        for setting in SHARED[keyword]:
            if keyword in config.options:
                config.refuse_unused(setting, f"optimizer.options.{keyword} is set too")
            elif not takes[keyword]:
                config.refuse_unused(setting, f"{config.name} has no {keyword} like AdamW's")
    return {keyword: value for keyword, value in values.items() if takes[keyword]}


def weight_decay_of(kind: type, config: OptimizerConfig) -> float:
    """The decay that the class will apply, however that was given."""
    if "weight_decay" not in keywords_of(kind):
        why = f"{config.name} has no weight_decay"
        if config.weight_decay:
            config.refuse_unused("weight_decay", why)
        if any(group.get("weight_decay") for group in config.groups):
            raise UsageError(f"A weight_decay in optimizer.groups would be ignored: {why}.")
        return 0.0
    if "weight_decay" not in config.options:
        return config.weight_decay
    config.refuse_unused("weight_decay", "optimizer.options.weight_decay is set too")
    if not is_non_negative(decay := config.options["weight_decay"]):
        raise UsageError(f"optimizer.options.weight_decay={decay} must be a number of at least 0.")
    return float(decay)
