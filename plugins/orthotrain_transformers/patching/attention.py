"""The patch `attention`: an entry in Transformers' attention interface that stands in for SDPA.

The model's config still says `sdpa`, so the model builds the masks that it always did. A call is
served only if the op's causal mask, window and documents reproduce its mask exactly.
"""

import inspect
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from orthotrain import Declined, visibility_mask
from orthotrain_transformers.patching.kernels import Kernels, in_force, precision_of

NAME = "orthotrain"
# The arguments that change the maths, and that the op has nothing like.
LACKING = {"softcap": "a cap", "s_aux": "sinks", "position_bias": "a bias", "dropout": "dropout"}


def is_candidate(module: Any) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return hasattr(module, "config") and "ALL_ATTENTION_FUNCTIONS" in getattr(code, "co_names", ())


class ConfigView:
    """A config that names another attention to one module. The config itself may be shared."""

    def __init__(self, config: Any, kernels: Kernels | None) -> None:
        vars(self).update(config=config, kernels=kernels)

    @property
    def _attn_implementation(self) -> Any:
        own = self.config._attn_implementation
        return NAME if self.kernels is None or (own == "sdpa" and in_force()) else own

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "config" not in vars(self):  # it is being copied
            raise AttributeError(name)
        return getattr(self.config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.config, name, value)


class Attention:
    def __init__(self, module: Any, kernels: Kernels) -> None:
        if (own := module.config._attn_implementation) != "sdpa":
            raise Declined(f"it uses {own} attention, and the kernel stands in only for sdpa")
        if not getattr(module, "is_causal", True):
            raise Declined("it isn't causal")
        self.module, self.kernels = module, kernels

    def install(self) -> None:
        self.module.config = ConfigView(self.module.config, self.kernels)


class Layout(NamedTuple):
    """A mask, as the op takes it."""

    window: int | None = None
    documents: Tensor | None = None
    blind: Tensor | None = None  # (batch, tokens, 1, 1): the pads that see no key, and give zeros


def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Takes and returns what any entry of the interface does."""
    kernels = module.config.kernels
    if kernels is None:
        return module.probed(q, k, v, *args, **kwargs)
    mask = args[0] if args else kwargs.get("attention_mask")
    why = _why_not(module, q, k, v, kwargs) or (len(args) > 1 and "it takes other arguments")
    layout = None if why else _layout(mask, q, k, kwargs.get("sliding_window"))
    if layout and (ops := kernels.ops("attention", v)):
        if mask is None and kernels.is_small(q):
            return ALL_ATTENTION_FUNCTIONS["sdpa"](module, q, k, v, *args, **kwargs)
        dtype, (window, documents, blind) = precision_of(v).dtype, layout
        try:
            mixed = ops.attention(
                *(q.to(dtype), k.to(dtype), v.to(dtype)),
                scale=kwargs.get("scaling"),
                window=window,
                documents=documents,
            ).transpose(1, 2)
            return (mixed if blind is None else mixed.masked_fill(blind, 0)).contiguous(), None
        except Declined as error:  # such as heads that are too wide
            why = error.reason
    kernels.passed_over["attention"] = why or "its mask is more than causal, a window and documents"
    return ALL_ATTENTION_FUNCTIONS["sdpa"](module, q, k, v, *args, **kwargs)


def _why_not(module: Any, q: Tensor, k: Tensor, v: Tensor, kwargs: dict[str, Any]) -> str | None:
    for name, what in LACKING.items():
        if isinstance(value := kwargs.get(name), Tensor) or value:
            return f"its scores have {what}"
    if kwargs.get("is_causal") is False or not getattr(module, "is_causal", True):
        return "it isn't causal"
    if k.shape != v.shape or q.shape[2:] != k.shape[2:]:
        return "its queries, keys and values differ in size"
    return None


def _layout(mask: Any, q: Tensor, k: Tensor, window: int | None) -> Layout | None:
    """Reading a mask waits for the device, so the first layer notes the answer on the mask."""
    if mask is None:
        return Layout()
    tokens = q.shape[2]
    if mask.dtype != torch.bool or mask.shape[1:] != (1, tokens, tokens) or mask.device != q.device:
        return None
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    key = window, len(q), object() if mask.is_inference() else mask._version
    known = vars(mask).setdefault("_orthotrain_layouts", {})
    if key not in known:
        sees = mask.expand(len(q), -1, -1, -1)[:, 0]
        starts = ~sees.diagonal(-1, 1, 2)  # a token that doesn't see the one before it
        documents = torch.nn.functional.pad(starts.cumsum(1), (1, 0))
        blind = ~sees.any(2)
        ours = visibility_mask(q, k, causal=True, window=window, documents=documents)[:, 0]
        facts = ((ours & ~blind[..., None]) == sees).all(), starts.any(), blind.any()
        same, packed, padded = torch.stack(facts).tolist()
        layout = window, documents if packed else None, blind[..., None, None] if padded else None
        known[key] = Layout(*layout) if same else None
    found: Layout | None = known[key]
    return found


transformers.AttentionInterface.register(NAME, attend)
