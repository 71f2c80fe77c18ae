"""Makes a config shallow, keeping a layer of every kind.

The kinds are read from the model itself, built on the meta device. So if the config has a field
that no rule here understands, the model may stay deeper than needed, but it loses no kind of layer.
"""

import re
from collections.abc import Hashable, Iterator
from typing import Any

from torch import nn

from orthotrain_transformers.shrinking.widths import Fields

DEPTH = re.compile(
    r"num_hidden_layers|n_layers?|num_layers(_per_stack)?|(num_)?(en|de)coder_layers"
    r"|num_blocks|depth"
)
LAYER_NUMBERS = re.compile(r".*(layers|layer_ids|_idxs?|_indices|_indexes)")
LEADING_LAYERS = re.compile(
    r"first_k_dense_replace|num_dense_(layers|blocks)|max_window_layers|n_input_layers"
    r"|.*layer_(index_start|index_end|start_index)"
)
TRAILING_LAYERS = ("num_kv_shared_layers", "n_output_layers")
KIND_LIST = re.compile(r".*(types?|pattern|rope_layers|theta)")
PERIOD = re.compile(r".*(layer_period|every_n_layers|_pattern|_interval|_layer_step|_sparse_step)")


def _layers_of(model: nn.Module, fields: Fields) -> nn.ModuleList:
    """The model's main list of layers: the largest, preferring one of the config's depth."""
    return max(
        _outermost_lists(model),
        key=lambda layers: (len(layers) in _depths(fields), len(list(layers.modules()))),
        default=nn.ModuleList(),
    )


def _outermost_lists(module: nn.Module) -> Iterator[nn.ModuleList]:
    for child in module.children():
        yield from [child] if isinstance(child, nn.ModuleList) else _outermost_lists(child)


def layer_kinds(model: nn.Module, fields: Fields, deep: Fields) -> list[Hashable]:
    """What tells each layer from the others, apart from its number. `deep` has every layer."""
    layers, depths = _layers_of(model, fields), _depths(deep)
    lists = [  # the fields that have an entry for each layer, such as `layer_types`
        name
        for name, value in deep.items()
        if KIND_LIST.fullmatch(name) and isinstance(value, list) and len(value) in depths
        if len(fields[name]) == len(layers)
    ]
    counts = sorted((name, value) for name, value in fields.items() if type(value) is int)
    kinds: list[Hashable] = []
    earlier: set[nn.Parameter] = set()
    for number, layer in enumerate(layers):
        shares_weights = not earlier.isdisjoint(layer.parameters())
        earlier.update(layer.parameters())
        leading = tuple(number < n for name, n in counts if LEADING_LAYERS.fullmatch(name))
        trailing = tuple(len(layers) - number <= n for name, n in counts if name in TRAILING_LAYERS)
        entries = tuple(str(fields[name][number]) for name in lists)
        kinds.append((_structure(layer), shares_weights, leading, trailing, entries))
    return kinds


def _depths(fields: Fields) -> list[int]:
    return [x for name, x in fields.items() if DEPTH.fullmatch(str(name)) and type(x) is int]


def _structure(layer: nn.Module) -> Hashable:
    """A layer's classes, its parameters' shapes, its flags, and which of its settings are set."""
    return frozenset(
        (
            re.sub(r"\d+", "", path),
            type(module).__name__,
            tuple((name, p.shape) for name, p in module.named_parameters(recurse=False)),
            tuple(
                (name, value if isinstance(value, bool | str) else value is None)
                for name, value in vars(module).items()
                if not name.startswith("_")
            ),
        )
        for path, module in layer.named_modules()
    )


def shallower(fields: Fields, kinds: list[Hashable]) -> Iterator[Fields]:
    """Shallower configs that may have every kind of layer, the shallowest first."""
    depth = len(kinds)
    if depth <= 2:
        return
    firsts = sorted({kinds.index(kind) for kind in kinds} | {0})
    if len(firsts) == 1:
        firsts = [0, 1]  # some faults, such as a scale by the layer's number, miss layer 0
    yield keep_layers(fields, firsts, depth)
    # If a kind of layer comes every n layers, first try n = 2, and then keep a whole period.
    periods = {k: 2 for k, v in fields.items() if PERIOD.fullmatch(k) and type(v) is int and v > 2}
    if periods:
        offsets = {k: 1 for k, v in fields.items() if k.endswith("layer_offset") and v}
        for count in (2, min(4, depth)):
            yield keep_layers(fields, list(range(count)), depth) | periods | offsets
    yield keep_layers(fields, sorted({*firsts, depth - 1}), depth)
    yield keep_layers(fields, list(range(firsts[-1] + 1)), depth)


def keep_layers(fields: Fields, kept: list[int], depth: int) -> Fields:
    """`fields`, with only the layers numbered `kept` out of `depth`."""
    new_number = {old: new for new, old in enumerate(kept)}

    def rewrite(name: str, value: Any) -> Any:
        if type(value) is int:
            if DEPTH.fullmatch(name):
                return max(1, value * len(kept) // depth)
            if LEADING_LAYERS.fullmatch(name):
                return sum(number < value for number in kept)
            if name in TRAILING_LAYERS:
                return sum(number >= depth - value for number in kept)
            if name == "n_recurrent_layers":  # those after the input layers
                start = fields.get("n_input_layers", 0)
                return sum(start <= number < start + value for number in kept)
            if name.endswith("layer_end_index") and value > 0:
                return sum(number <= value for number in kept) - 1
        if isinstance(value, dict) and name == "per_layer_config":
            return {new_number[int(k)]: v for k, v in value.items() if int(k) in new_number}
        if isinstance(value, list):
            numbers = LAYER_NUMBERS.fullmatch(name) and all(type(each) is int for each in value)
            if numbers and value == sorted(set(value)):
                return [new_number[number] for number in value if number in new_number]
            if len(value) == depth:
                if numbers and max(value) > 1:  # each layer names another, such as its keys' source
                    return [new_number.get(value[old], new) for old, new in new_number.items()]
                return [value[number] for number in kept]
        return value

    return {name: rewrite(name, value) for name, value in fields.items()}


def with_shallow_parts(fields: Fields, text: str | None) -> Fields:
    """`fields`, with two layers in each part but the text's, such as a vision tower.

    A backbone also keeps the layers whose outputs are read, which it counts from 1.
    """
    shallow = dict(fields)
    for name, part in fields.items():
        if name != text and isinstance(part, dict):
            depths = _depths(part)
            if depths and depths[0] > 2:
                read = part.get("out_indices") or []
                kept = sorted({0, depths[0] - 1, *(n - 1 for n in read if 0 < n <= depths[0])})
                shallow[name] = keep_layers(part, kept, depths[0])
                if read:
                    renumbered = [sum(layer < n for layer in kept) for n in read]
                    shallow[name] |= {"out_indices": renumbered, "out_features": None}
    return shallow
