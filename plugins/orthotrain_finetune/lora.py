"""LoRA (Hu et al., 2021): the model is frozen, and each target projection gains a low-rank term.

The maths, the first values and the names of the targets are PEFT's.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from orthotrain import AdapterConfig, Attention, Block, LazyTensors, LowRankSum, Ops, UsageError


class Projection(NamedTuple):
    """Some rows of one of a module's weights."""

    name: str  # of its module in Transformers, such as model.layers.0.self_attn.q_proj
    owner: nn.Module
    weight: str
    rows: tuple[int, int]


class Adapter(nn.Module):
    """The terms for one weight. Called on that weight, it gives what an op takes in its place."""

    keeps_contract = True

    def __init__(self, targets: list[Projection], settings: AdapterConfig, ops: Ops) -> None:
        super().__init__()
        self.names = tuple(one.name for one in targets)
        self.spans = tuple(one.rows for one in targets)
        self.scale, self.ops = settings.scale, ops
        self.is_transposed = _is_conv1d(targets[0].owner)
        width = getattr(targets[0].owner, targets[0].weight).shape[0 if self.is_transposed else 1]
        rank, rows = settings.rank or 0, sum(stop - start for start, stop in self.spans)
        bound = width**-0.5  # as for nn.Linear
        self.a = nn.Parameter(torch.empty(len(targets) * rank, width).uniform_(-bound, bound))
        self.b = nn.Parameter(torch.zeros(rows, rank))

    def forward(self, weight: Tensor) -> LowRankSum:
        base = weight.T if self.is_transposed else weight
        return LowRankSum(base, self.a, self.b, self.spans, self.scale)


class _Passes:
    """Knows whether a model is computing, from hooks on the modules that hold its projections."""

    def __init__(self) -> None:
        self._outermost: nn.Module | None = None

    def watch(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self._enter)
        module.register_forward_hook(self._leave, always_call=True)

    def _enter(self, module: nn.Module, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._outermost is None:
            self._outermost = module

    def _leave(self, module: nn.Module, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._outermost is module:
            self._outermost = None

    # Generation keeps its graph under such hooks, and may skip the logits that it doesn't need.
    _enter.is_bookkeeping = _leave.is_bookkeeping = True  # type: ignore[attr-defined]

    @property
    def is_under_way(self) -> bool:
        """Backward counts too, since it may recompute a forward without calling its hooks."""
        if torch.compiler.is_compiling() or self._outermost is not None:
            return True
        return torch._C._current_graph_task_id() != -1


class _Adapted(nn.Module):
    """Mixed into the class of a module that has an adapter.

    A model may compute with `weight` and never call the module, as Mamba does with its `dt_proj`.
    So during a pass, that includes the adapter. At any other time it is the frozen parameter.
    """

    weight_adapter: Adapter
    passes: _Passes

    @property
    def weight(self) -> Any:
        frozen: Any = self._parameters["weight"]
        if not self.passes.is_under_way:
            return frozen
        with torch.autocast(frozen.device.type, enabled=False):
            summed = self.weight_adapter(frozen).summed().to(frozen.dtype)
        return summed.T if self.weight_adapter.is_transposed else summed


class _AdaptedProduct(_Adapted):
    """For a module that computes just x Wᵀ + bias. It keeps the term apart from the weight."""

    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        adapter, device = self.weight_adapter, input.device.type
        weight: LowRankSum = adapter(self._parameters["weight"])
        if adapter.is_transposed:
            product = linear(input, weight.base, self.bias)
            return product + weight.term_times(input).to(product.dtype)
        if torch.is_autocast_enabled(device):
            input = input.to(torch.get_autocast_dtype(device))
        y: Tensor = adapter.ops.linear(input, weight, self.bias)
        return y


@cache
def _adapted_class(kind: type[nn.Module]) -> type[Any]:
    """Any other `forward` stays as it is, since it may do more, as a router's does."""
    is_product = kind.forward is nn.Linear.forward or kind.__name__ in ("Conv1D", "FalconLinear")
    mixed_in = _AdaptedProduct if is_product else _Adapted
    return type(kind.__name__, (mixed_in, kind), {})


def add_adapter(model: nn.Module, settings: AdapterConfig, ops: Ops) -> None:
    """Freeze the model, and give each target its term."""
    by_weight: dict[tuple[nn.Module, str], list[Projection]] = {}
    for target in _targets(model, settings.targets):
        by_weight.setdefault((target.owner, target.weight), []).append(target)
    model.requires_grad_(False)
    passes = _Passes()
    for (owner, weight), targets in by_weight.items():
        owner.add_module(f"{weight}_adapter", Adapter(targets, settings, ops))
        if weight == "weight":  # our own blocks look for their adapters, in `orthotrain.adapted`
            kind: Any = type(owner)
            owner.__class__, vars(owner)["passes"] = _adapted_class(kind), passes
    for module in model.modules():
        holds_one = any(isinstance(x, _Adapted) for x in module.modules())
        if holds_one and not isinstance(module, _AdaptedProduct):
            passes.watch(module)


def read_as_weights(model: nn.Module, forward: Callable[[], object]) -> list[str]:
    """The targets whose adapter reaches `forward` only as a part of their `weight`."""
    owners = [x for x in model.modules() if isinstance(x, _Adapted)]
    products, called = [x for x in owners if isinstance(x, _AdaptedProduct)], set[nn.Module]()
    with ExitStack() as hooks:
        for module in *products, *(x.weight_adapter for x in owners):
            hooks.enter_context(module.register_forward_pre_hook(lambda x, _: called.add(x)))
        if owners:
            forward()
    read = [x.weight_adapter for x in owners if x.weight_adapter in called and x not in called]
    return [adapter.names[0] for adapter in read if adapter.b.any()]


def _targets(model: nn.Module, names: list[str] | None) -> list[Projection]:
    """As in PEFT, a name picks each projection whose dotted name ends with it."""
    found = list(_projections(model))
    if not found:
        raise UsageError(
            f"adapter.rank needs projections to adapt, and {type(model).__name__} has none but its "
            "head.\nThey may be nn.Linear, Conv1D, or those of orthotrain.Block."
        )
    picked = {x: [one for one in found if f".{one.name}".endswith(f".{x}")] for x in names or ()}
    for name in (name for name, matches in picked.items() if not matches):
        known = ", ".join(dict.fromkeys(one.name.rpartition(".")[2] for one in found))
        raise UsageError(
            f"adapter.targets names {name}, which is no projection of this model that can be "
            f"adapted.\nChoose among {known}."
        )
    return [one for one in found if not names or any(one in x for x in picked.values())]


def _projections(model: nn.Module) -> Iterator[Projection]:
    """All but the head. Those inside a model of Transformers are named from that model down."""
    inner = (x for x in model.named_modules() if hasattr(x[1], "get_output_embeddings"))
    prefix, root = next(inner, ("", model))
    head = _head(root)
    for whole_path, module in model.named_modules():
        path = whole_path.removeprefix(f"{prefix}.")
        layer = path.replace("blocks.", "model.layers.", 1).removesuffix(".attention")
        if isinstance(module, Attention):
            config = module.config
            q, kv = (n * config.head_size for n in (config.heads, config.key_value_heads))
            sizes = {"q": q, "k": kv, "v": kv}
            yield from _stacked(module, "qkv", f"{layer}.self_attn", sizes)
            yield from _stacked(module, "out", f"{layer}.self_attn", {"o": config.width})
        elif isinstance(module, Block) and not hasattr(module, "mlp"):
            width, hidden = module.down.shape
            parts = ("up",) if len(module.gate_up) == hidden else ("gate", "up")
            yield from _stacked(module, "gate_up", f"{layer}.mlp", dict.fromkeys(parts, hidden))
            yield from _stacked(module, "down", f"{layer}.mlp", {"down": width})
        elif _is_conv1d(module):
            yield Projection(path, module, "weight", (0, module.get_parameter("weight").shape[1]))
        elif isinstance(module, nn.Linear) and module is not head:
            parent = model.get_submodule(whole_path.rpartition(".")[0])
            if not isinstance(parent, nn.MultiheadAttention):  # which never calls its out_proj
                yield Projection(path, module, "weight", (0, module.out_features))


def _stacked(
    owner: nn.Module, weight: str, prefix: str, sizes: dict[str, int]
) -> Iterator[Projection]:
    start = 0
    for name, size in sizes.items():
        yield Projection(f"{prefix}.{name}_proj", owner, weight, (start, start + size))
        start += size


def _head(model: Any) -> nn.Module | None:
    """The module that the model names, or else the outermost with as many rows as an embedding."""
    if hasattr(model, "get_output_embeddings"):
        named: nn.Module | None = model.get_output_embeddings()
        return named
    sizes = {x.num_embeddings for x in model.modules() if isinstance(x, nn.Embedding)}
    linears = ((path, x) for path, x in model.named_modules() if isinstance(x, nn.Linear))
    by_depth = {path.count("."): x for path, x in linears if x.out_features in sizes}
    return by_depth[min(by_depth)] if by_depth else None


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's projection, whose weight is (inputs, outputs)."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def adapters(model: nn.Module) -> dict[str, Adapter]:
    """Each by the name of the weight that it adapts."""
    named = model.named_modules()
    return {path.removesuffix("_adapter"): x for path, x in named if isinstance(x, Adapter)}


def has_adapter(model: nn.Module) -> bool:
    return bool(adapters(model))


class MergedWeights(LazyTensors):
    """The state dict of the model without an adapter that computes the same, with sums in fp32.

    Each sum is made when it is read. `weights` stand in for the model's own frozen ones.
    """

    def __init__(self, model: nn.Module, weights: LazyTensors | None = None) -> None:
        own, found = model.state_dict(keep_vars=True), adapters(model)
        self._frozen = weights or LazyTensors.of(model.state_dict())
        by_weight = {own[name]: adapter for name, adapter in found.items()}
        self._adapters = {name: by_weight[x] for name, x in own.items() if x in by_weight}
        owners = Counter(x for module in model.modules() for x in module.parameters(recurse=False))
        self._shared = {name for name in self._adapters if owners[own[name]] > 1}
        left_out = {x for adapter in found.values() for x in adapter.parameters()}
        readers = {k: self._frozen.readers[k] for k, x in own.items() if x not in left_out}
        super().__init__(readers | {name: partial(self._summed, name) for name in self._adapters})

    def described(self, name: str) -> tuple[torch.Size, torch.dtype]:
        shape, dtype = self._frozen.described(name)
        return shape, torch.float32 if name in self._adapters else dtype

    @torch.no_grad()
    def _summed(self, name: str) -> list[Tensor]:
        if name in self._shared:
            raise UsageError(
                f"The adapter of {name} can't be merged, since other modules share that weight.\n"
                "Export it with --adapter, or train with adapter.targets that lack it."
            )
        summed = self._frozen[name].to(torch.float32, copy=True)
        whole: LowRankSum = self._adapters[name](summed)
        for (a, b), (start, stop) in zip(whole.terms(), whole.spans, strict=True):
            whole.base[start:stop].addmm_(b, a, alpha=whole.scale)
        return [summed]


@torch.no_grad()
def peft_adapter(
    model: nn.Module, settings: AdapterConfig, base: str | None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What PEFT keeps in adapter_config.json, and in adapter_model.safetensors."""
    found, tensors = adapters(model), {}
    for weight, adapter in found.items():
        terms = adapter(model.get_parameter(weight)).terms()
        for name, (a, b) in zip(adapter.names, terms, strict=True):
            tensors[f"base_model.model.{name}.lora_A.weight"] = a.clone()
            tensors[f"base_model.model.{name}.lora_B.weight"] = b.clone()
    names = [name for adapter in found.values() for name in adapter.names]
    short = settings.targets or sorted({x.rpartition(".")[2] for x in names})
    # By a short name PEFT would adapt stacked experts too, or an attention's inner projection.
    has_more = any(x.ndim == 3 for x in model.parameters()) or any(
        isinstance(x, nn.MultiheadAttention) for x in model.modules()
    )
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": settings.rank,
        "lora_alpha": settings.alpha or settings.rank,
        "target_modules": names if has_more else short,
        "fan_in_fan_out": any(adapter.is_transposed for adapter in found.values()),
        "inference_mode": True,
    }
    return config, tensors
