"""The patch `qkv_rope`, for any attention module that starts with what `ops.qkv_rope` computes.

Such a module projects, may normalise each head of q and k, and turns them. It then updates the
cache, calls the attention interface, and projects the result.
"""

import inspect
from itertools import permutations, product
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from orthotrain import BUILT_IN_OPS, Declined, Ops
from orthotrain_transformers.patching import norms, probes
from orthotrain_transformers.patching.attention import ConfigView
from orthotrain_transformers.patching.kernels import Kernels, Patch, can_merge, for_products, merged

CACHES = "cache", "past_key_values"  # the name changed in Transformers 5
POSITIONS = "position_ids", "cache_position"
OTHERWISE = "it does more or less than project, normalise each head, and turn halves by RoPE"


class QkvRope(Patch):
    def __init__(self, module: Any, kernels: Kernels) -> None:
        others = {name: x for name, x in module.named_children() if not probes.is_projection(x)}
        super().__init__(module, kernels, others)
        self.takes = set(inspect.signature(type(module).forward).parameters) - {"self", "kwargs"}
        self.dim: int = getattr(module, "head_dim", 0)
        if "position_embeddings" not in self.takes or not self.dim:
            raise Declined("it takes no tables for RoPE")
        weighted = {name: x for name, x in others.items() if list(x.parameters())}
        if list(module.parameters(recurse=False)):
            raise Declined("it has weights of its own, such as sinks")
        if not all(map(norms.is_candidate, weighted.values())):
            raise Declined(OTHERWISE)
        found = {name: norms.Norm(x, kernels) for name, x in weighted.items()}
        # What the module gives the interface beside its own keywords, in eval and in training.
        self.constants = [self._probe(found, training) for training in (False, True)]

    def _probe(self, found: dict[str, norms.Norm], training: bool) -> dict[str, Any]:
        """Finds each child's role, or raises `Declined`."""
        scales = {name: torch.randn(norm.module.weight.shape) for name, norm in found.items()}
        children = {
            name: probes.stand_in(norm.module, {}, {"weight": scales[name] - norm.offset})
            for name, norm in found.items()
        }
        twin, seen = probes.stand_in(self.module, children, {}).train(training), SimpleNamespace()

        def interface(q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
            with torch._C.DisableTorchFunction():
                mixed = torch.randn(q.shape).transpose(1, 2).contiguous()
            vars(seen).update(qkv=(q, k, v), mask=attention_mask, kwargs=kwargs, mixed=mixed)
            return mixed, seen

        def update(k: Tensor, v: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
            seen.layer = layer
            return 2 * k, 3 * v

        twin.config, twin.probed = ConfigView(self.module.config, None), interface
        x, mask = torch.randn(*probes.SHAPE, probes.WIDTH), object()
        cos, sin = torch.randn(2, probes.SHAPE[1], self.dim // 2)
        tables = tuple(one.repeat(len(x), 1, 2) for one in (cos, sin))
        passed: dict[str, Any] = dict.fromkeys(POSITIONS, torch.arange(probes.SHAPE[1])[None] + 5)
        passed |= {"use_cache": True, "any_other_keyword": object()}
        cache: dict[str, Any] = {
            name: SimpleNamespace(update=update) for name in self.takes & {*CACHES}
        }
        given: dict[str, Any] = {
            "hidden_states": x,
            "position_embeddings": tables,
            "attention_mask": mask,
        }
        result = probes.probe(twin, **passed | given | cache)

        inputs, outputs = probes.projections_of(twin)
        if not (hasattr(seen, "qkv") and hasattr(seen, "layer") and len(outputs) == 1):
            raise Declined(OTHERWISE)
        (self.output, matrix), self.layer = *outputs.items(), seen.layer
        self.heads, self.kv_heads = seen.qkv[0].shape[1], seen.qkv[1].shape[1]
        self.known = {*given, *cache, *passed}
        self.kept_back = {*given, *cache, *(passed.keys() - seen.kwargs.keys())}
        constants = {k: x for k, x in seen.kwargs.items() if x is not passed.get(k, passed)}
        plain = (
            seen.mask is mask,
            "any_other_keyword" not in self.kept_back,
            all(x is None or isinstance(x, int | float) for x in constants.values()),
            len(result) == 2 and result[1] is seen,
            probes.agree(result[0], seen.mixed.flatten(2) @ matrix.T),
            len(inputs) in (1, 3),
            sum(map(len, inputs.values())) == (self.heads + 2 * self.kv_heads) * self.dim,
            [len(x) for x in scales.values()] in ([], [self.dim] * 2),
            len({norm.eps for norm in found.values()}) <= 1,
        )
        if not all(plain):
            raise Declined(OTHERWISE)
        parts = SimpleNamespace(**{op: BUILT_IN_OPS[op].reference for op in ("rmsnorm", "rope")})
        for order, normed in product(permutations(inputs), permutations(found)):
            self.inputs, self.norms = order, [found[name] for name in normed]
            weight, options = torch.cat([inputs[n] for n in order]), [scales[n] for n in normed]
            q, k, v = BUILT_IN_OPS["qkv_rope"].reference(
                x, weight, cos, sin, ops=parts, **self._options(options)
            )
            if all(map(probes.agree, seen.qkv, (q, 2 * k, 3 * v))):
                return constants
        raise Declined(OTHERWISE)

    def _options(self, scales: list[Tensor]) -> dict[str, Any]:
        options: dict[str, Any] = {"heads": self.heads, "kv_heads": self.kv_heads}
        if scales:
            options |= {"q_norm": scales[0], "k_norm": scales[1], "eps": self.norms[0].eps}
        return options

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, tables = self.module, kwargs.get("position_embeddings")
        x: Any = args[0] if args else kwargs.get("hidden_states")
        cache = kwargs.get(CACHES[0], kwargs.get(CACHES[1]))
        interface = ALL_ATTENTION_FUNCTIONS.get(module.config._attn_implementation) or getattr(
            inspect.getmodule(inspect.unwrap(type(module).forward)), "eager_attention_forward", None
        )
        unknown = any(kwargs.get(name) is not None for name in self.takes - self.known)
        usual_cache = cache is None or type(cache) is transformers.DynamicCache
        if len(args) > 1 or unknown or not (usual_cache and interface and self._fits(x, tables)):
            why = "it is called with other arguments, such as tables for part of each head"
            self.kernels.passed_over["qkv_rope"] = why
            return None
        if (ops := self.kernels.ops("qkv_rope", x)) is None:
            return None
        q, k, v = self._project(ops, x, tables)
        if cache is not None:
            k, v = cache.update(k, v, self.layer)
        keywords = {k: x for k, x in kwargs.items() if k not in self.kept_back and k not in CACHES}
        keywords |= self.constants[module.training]
        mixed, weights = interface(module, q, k, v, kwargs.get("attention_mask"), **keywords)
        return module._modules[self.output](mixed.reshape(*x.shape[:2], -1)), weights

    def _fits(self, x: Any, tables: Any) -> bool:
        if x.ndim != 3 or not isinstance(tables, tuple) or len(tables) != 2:
            return False
        shapes = (1, x.shape[1], self.dim), (*x.shape[:2], self.dim)
        fits = all(
            t.shape in shapes and t.device == x.device and not t.requires_grad for t in tables
        )
        return fits and all(norm.is_as_probed() and norm.fits(x, self.dim) for norm in self.norms)

    def _project(self, ops: Ops, x: Tensor, tables: Any) -> list[Tensor]:
        """q, k and v, each as (batch, its heads, tokens, dim)."""
        projections = [self.module._modules[name] for name in self.inputs]
        # The ops have one table for all samples, so samples with their own become one long one.
        batch, rows = len(x), (1, -1) if len(tables[0]) > 1 else x.shape[:2]
        cos, sin = _halves(*tables)
        if can_merge(projections, x) and len({one.bias is None for one in projections}) == 1:
            x = for_products(x if rows[0] == batch else x.reshape(*rows, x.shape[2]))
            weight = merged([one.weight for one in projections])
            biases = [one.bias for one in projections]
            options = self._options([norm.scale(x.dtype) for norm in self.norms])
            bias = None if biases[0] is None else merged(biases)
            parts = ops.qkv_rope(x, weight, cos, sin, bias=bias, **options)
        else:  # the projections are called as they are, with their hooks and adapters
            counts, parts = [self.heads, self.kv_heads, self.kv_heads], [p(x) for p in projections]
            if len(parts) == 1:
                parts = parts[0].split([count * self.dim for count in counts], -1)
            parts = [one.reshape(*rows, n, self.dim) for one, n in zip(parts, counts, strict=True)]
            for index, norm in enumerate(self.norms):
                parts[index] = norm.normed(ops, parts[index])
            q, k, v = (one.transpose(1, 2) for one in parts)
            parts = *ops.rope(q, k.to(q.dtype), cos, sin), v
        if len(parts[0]) == batch:
            return list(parts)
        return [one.squeeze(0).unflatten(1, (batch, -1)).transpose(0, 1) for one in parts]


def _halves(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Transformers' tables hold each angle twice, which the gate confirms. Every layer gets the
    same two tensors, so the first notes their halves on them."""
    versions = [None if one.is_inference() else one._version for one in (cos, sin)]
    key = id(sin), versions, torch.is_inference_mode_enabled()
    noted = vars(cos).get("_orthotrain_halves")
    if noted is None or noted[0] != key:
        wide = torch.promote_types(cos.dtype, torch.float32)
        halves = [one.flatten(0, 1).chunk(2, 1)[0].to(wide).contiguous() for one in (cos, sin)]
        noted = vars(cos)["_orthotrain_halves"] = key, sin, *halves
    return noted[2], noted[3]
