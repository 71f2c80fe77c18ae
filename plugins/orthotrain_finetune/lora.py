"""LoRA (Hu et al., 2021): the model is frozen, and each target projection gains a low-rank term.

The maths, the first values and the names of the targets are PEFT's.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from orthotrain import AdapterConfig, Attention, Block, LowRankSum, Ops, UsageError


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


class AdaptedLinear(nn.Linear):
    """What a plain `nn.Linear` becomes, so that one op does both of its products."""

    weight_adapter: Adapter

    def forward(self, input: Tensor) -> Tensor:
        adapter = self.weight_adapter
        device = input.device.type
        x = (
            input.to(torch.get_autocast_dtype(device))
            if torch.is_autocast_enabled(device)
            else input
        )
        y: Tensor = adapter.ops.linear(x, adapter(self.weight), self.bias)
        return y


def _add_term(module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """The forward hook of any other kind of projection, whose own forward stays as it is."""
    adapter: Adapter = module.weight_adapter
    term: Tensor = adapter(module.weight).term_times(inputs[0])
    return output + term.to(output.dtype)


def add_adapter(model: nn.Module, settings: AdapterConfig, ops: Ops) -> None:
    """Freeze the model, and give each target its term."""
    by_weight: dict[tuple[nn.Module, str], list[Projection]] = {}
    for target in _targets(model, settings.targets):
        by_weight.setdefault((target.owner, target.weight), []).append(target)
    model.requires_grad_(False)
    # Out of training, this layer goes round its projections unless one of them has a hook.
    layers = (x for x in model.modules() if isinstance(x, nn.TransformerEncoderLayer))
    need_hooks = {child for layer in layers for child in layer.children()}
    for (owner, weight), targets in by_weight.items():
        owner.add_module(f"{weight}_adapter", Adapter(targets, settings, ops))
        if type(owner) is nn.Linear and owner not in need_hooks:
            owner.__class__ = AdaptedLinear
        elif weight == "weight":
            owner.register_forward_hook(_add_term)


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


@torch.no_grad()
def merged_weights(model: nn.Module) -> dict[str, Tensor]:
    """The state dict of the model without an adapter that computes the same, with sums in fp32."""
    weights = model.state_dict()
    for name, adapter in adapters(model).items():
        del weights[f"{name}_adapter.a"], weights[f"{name}_adapter.b"]
        summed = adapter(weights[name]).summed()
        weights[name] = summed.T.contiguous() if adapter.is_transposed else summed
    return weights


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
