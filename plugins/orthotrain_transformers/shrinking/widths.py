"""Makes a config's sizes small, by what each field's name says that it measures.

No rule names a model. A size never grows, a size that is off (None or 0) stays off, and fields
that don't measure anything, such as activations and rates, stay as they are.
"""

import copy
import re
from typing import Any

from torch.utils._pytree import tree_map

from orthotrain_transformers.library import POSITION_COUNT, TOKEN_ID

Fields = dict[str, Any]

HEADS = 4
VOCABULARY = 256
WINDOW = 8  # shorter than most samples
SOFT_CAP = 2.0  # low enough that ignoring the cap changes a small model's fp32 result
POSITIONS = 2048
EXPERTS = 4

HIDDEN = re.compile(r"hidden_size|d_model|n_embd|emb_dim|dim")
HEAD_COUNT = re.compile(r"(?!.*(key_value|kv|key)_heads)(.*heads(_per_layer)?|n_head)")
HEAD_SIZE = re.compile(
    r".*(head_?dim|head_size|d_head|dim_head|d_kv|kv_channels|rotary_dim|pre_attn_scalar)"
)
# The fields that a batch must fit.
INPUTS = re.compile(f".*vocab.*|{TOKEN_ID.pattern}|{POSITION_COUNT.pattern}")
# What a config may say of how to run it, which can name code on the hub.
NOT_ARCHITECTURE = re.compile(r"auto_map|quantization_config|(torch_)?dtype|.*_implementation.*")

# The first pattern that matches a whole name gives the most that the field may be.
LIMITS = {
    r".*vocab(_size)?(_base|_per_layer_input)?": VOCABULARY,
    r".*(_per_tok|_per_token|moe_top_?k|top_k_experts|moe_k)": 2,
    r".*shared_experts": 2,
    r".*(experts|expert_num)": EXPERTS,
    r"topk_group": 1,
    r"index_num_heads": 2,  # these are query heads of one group
    r"index(er)?_n_heads": 32,  # with fewer, all often score 0, and top-k hits a tie
    r".*(n_?groups?|expert_group|o_groups|_parts|heads_per_ngram)": 2,
    r"(?!.*(pattern|layers)).*(window|chunk_size|chunk_length|local_attention).*": WINDOW,
    r".*(index_topk|_budget|_local_tokens|_pool_size|rel_extent|floor_scale|_n_floor)": WINDOW,
    r".*(topk_blocks|_sink_tokens)": 2,
    r".*(block_size|compression|compress_rates?|compress_ratios?)": 4,
    r".*(state_size|d_state|_rank|lowrank|multiple_of|divisible_by|per_layer_input)": 16,
}
# These keep their ratio to the hidden size, up to twice it.
WIDTH = re.compile(
    r".*(intermediate_size.*|(hidden|embedding|forward|proj)_(size|dim)|(ffn?|embed|embds|mid)_dim"
    r"|_inner|_width|d_ssm|dim_ff|d_?ff|d_model|decoder_in_channels)"
)

# The same for images and sound. A list has an entry for each stage of a model.
MEDIA_LIMITS = {
    r"patch_size": 8,
    r"num_frames|frames_per_clip|mm_tokens_per_image|num_queries|num_detection_tokens": 4,
    r"conv_dim|conv_channels|num_conv_pos_embeddings": 16,
    r"max_source_positions|max_length": 32,
}
STAGE_WIDTHS = re.compile(r"(neck_)?hidden_sizes|(stem|stage_\w+|encoder_in)_channels")


def narrowed(
    config: Any, head_size: int, *, same_inputs: bool, ids: dict[int, int] | None
) -> Fields:
    """The fields of a narrow `config`, whose main attention heads have `head_size` channels."""
    fields = _narrowed(config, head_size, {}, same_inputs)
    if ids:
        special = {name: x for name, x in fields.items() if TOKEN_ID.fullmatch(name)}
        fields |= tree_map(lambda x: ids.get(x, x), special) | {"vocab_size": len(ids)}
    return fields if same_inputs else _with_small_media(fields, 2 * head_size)


def _narrowed(config: Any, head_size: int, token_ids: dict[int, int], same_inputs: bool) -> Fields:
    """A model's parts share `token_ids`, which has the special tokens' new ids."""
    fields = config.to_dict()
    parts = {name: part for name, part in vars(config).items() if hasattr(part, "to_diff_dict")}
    own = {name: value for name, value in fields.items() if name not in parts}
    small = _with_unset_sizes(_Sizes(own, head_size, token_ids).shrink(own))
    small |= {name: x for name, x in own.items() if same_inputs and INPUTS.fullmatch(name)}
    small |= {name: _narrowed(x, head_size, token_ids, same_inputs) for name, x in parts.items()}
    if "out_hidden_size" in (small.get("vision_config") or ()) and small.get("text_config"):
        small["vision_config"]["out_hidden_size"] = small["text_config"]["hidden_size"]
    return _without_derived(type(config), fields, small)


def _with_small_media(fields: Fields, image_size: int) -> Fields:
    """`fields`, for small images and short sounds, and with narrow stages of two blocks."""
    patch = fields["patch_size"] if type(fields.get("patch_size")) is int else 1

    def small(name: str, value: Any, in_stages: bool = False) -> Any:
        if isinstance(value, dict):
            return _with_small_media(value, image_size)
        if isinstance(value, list | tuple):
            return [small(name, each, in_stages=True) for each in value]
        if type(value) is not int:
            return value
        if in_stages and (name == "depths" or HEAD_COUNT.fullmatch(name)):
            return min(value, 2)
        if name == "window_size" and "patch_size" in fields:  # in patches, or in pixels if merged
            return 2 if "spatial_merge_size" not in fields else 16 * fields["spatial_merge_size"]
        if name == "encoder_stride":  # it undoes the patches, and any merging of them
            return int(value * small("patch_size", patch) // patch)
        if name == "embed_dim" and "depths" in fields:  # each stage doubles it
            return min(value, 16)
        if STAGE_WIDTHS.fullmatch(name):
            return min(value, max(16, value // 128 * 16))
        limits = MEDIA_LIMITS | {r"image_size|crop_size": image_size}
        return min([value, *(most for x, most in limits.items() if re.fullmatch(x, name))])

    return {name: small(str(name), value) for name, value in fields.items()}


class _Sizes:
    """One config's main sizes, before and after. Each other size is set in proportion to them."""

    def __init__(self, fields: Fields, head_size: int, token_ids: dict[int, int]) -> None:
        self.fields = fields
        hidden = _first_size(fields, HIDDEN)
        self.hidden = hidden or HEADS * head_size
        self.heads = (
            _first_size(fields, "num_attention_heads") or _first_size(fields, HEAD_COUNT) or HEADS
        )
        self.head_size = (
            _first_size(fields, "head_dim") or _first_size(fields, "qk_rope_head_dim")
        ) or self.hidden // self.heads
        # A config that is narrow already keeps its heads and widths, which fit each other.
        self.narrow = hidden is not None and hidden <= HEADS * head_size
        self.new_hidden = min(self.hidden, HEADS * head_size)
        self.new_head_size = self.head_size if self.narrow else head_size
        self.token_ids = token_ids

    def shrink(self, fields: Fields) -> Fields:
        names = (name for name in fields if not NOT_ARCHITECTURE.fullmatch(str(name)))
        return {name: self._shrunk(str(name), fields[name], fields) for name in names}

    def _shrunk(self, name: str, value: Any, siblings: Fields) -> Any:
        if isinstance(value, dict):
            if _limit(name):  # such as a rate of compression for each kind of layer
                return {key: self._shrunk(name, each, siblings) for key, each in value.items()}
            return self.shrink(value)
        if isinstance(value, list | tuple):
            if name in ("short_factor", "long_factor", "mrope_section"):
                return self._shrunk_rope_list(name, list(value))
            return [self._shrunk(name, each, siblings) for each in value]
        if re.search("soft_?cap", name) and type(value) in (int, float):
            return type(value)(min(value, SOFT_CAP))
        if type(value) is not int or value <= 0:
            return value
        return min(value, self._at_most(name, value, siblings))

    def _at_most(self, name: str, value: int, siblings: Fields) -> int:
        if TOKEN_ID.fullmatch(name):
            return self._token_id(value)
        if POSITION_COUNT.fullmatch(name):
            # Scaled RoPE takes its frequencies from this field, and keeps no table of positions.
            rope = self.fields.get("rope_parameters") or self.fields.get("rope_scaling")
            return value if re.search(r"'(long_)?factor'", str(rope)) else POSITIONS
        if limit := _limit(name):
            return limit
        if self.narrow:
            return 4 * self.hidden if WIDTH.fullmatch(name) else value
        if HEAD_COUNT.fullmatch(name):
            return HEADS
        if name.endswith("heads"):  # key-value heads: grouped attention stays grouped
            return HEADS if value >= self._heads_beside(name, siblings) else HEADS // 2
        if HEAD_SIZE.fullmatch(name):
            return self._head_size(name, value, siblings)
        return self._width(value) if HIDDEN.fullmatch(name) or WIDTH.fullmatch(name) else value

    def _width(self, width: int) -> int:
        return min(2 * self.new_hidden, max(16, width * self.new_hidden // self.hidden // 8 * 8))

    def _head_size(self, name: str, size: int, siblings: Fields) -> int:
        # If heads * size equals a width, as a state-space layer requires, keep them equal.
        heads = self._heads_beside(name, siblings)
        inner = (
            _first_size(siblings, ".*d_ssm")
            or (_first_size(siblings, ".*expand") or 1) * self.hidden
        )
        if heads * size == inner and not name.startswith(("rotary", "qk_", "query_pre")):
            return self._width(inner) // min(heads, HEADS)
        return max(4, round(size * self.new_head_size / self.head_size / 4) * 4)

    def _heads_beside(self, name: str, siblings: Fields) -> int:
        """The count of heads in the kind of layer that a field is about, such as `mamba_`."""
        kind = name.partition("_")[0]
        if kind in ("num", "n", "head", "d"):
            kind = "num_attention"
        return _first_size(siblings, f"(?=.*{kind}){HEAD_COUNT.pattern}") or self.heads

    def _token_id(self, token: int) -> int:
        """Special tokens move to the end of the small vocabulary, and stay distinct."""
        if token < VOCABULARY:
            return token
        return self.token_ids.setdefault(token, VOCABULARY - 1 - len(self.token_ids) % 32)

    def _shrunk_rope_list(self, name: str, values: list[Any]) -> list[Any]:
        """Shrinks a list with a factor for each frequency, or with counts of frequencies."""
        if name != "mrope_section":
            count = len(values) * self.new_head_size // self.head_size
            return [values[i * len(values) // count] for i in range(count)]
        rest = [n * self.new_head_size // self.head_size for n in values[1:]]
        return [sum(values) * self.new_head_size // self.head_size - sum(rest), *rest]


def _limit(name: str) -> int | None:
    return next((most for pattern, most in LIMITS.items() if re.fullmatch(pattern, name)), None)


def _first_size(fields: Fields, pattern: str | re.Pattern[str]) -> int | None:
    """The first size among `fields` whose name matches."""
    found = (value for name, value in fields.items() if re.fullmatch(pattern, str(name)))
    return next((value for value in found if type(value) is int and value > 0), None)


def _with_unset_sizes(fields: Fields) -> Fields:
    """Some types' defaults leave out a size that their model can't do without."""
    heads, hidden = _first_size(fields, "num_attention_heads"), _first_size(fields, "hidden_size")
    fallbacks = {"num_key_value_heads": heads, "head_dim": heads and hidden and hidden // heads}
    if fields.get("num_experts_per_tok", 0) is None:
        fallbacks |= {"num_experts_per_tok": 2, "n_routed_experts": EXPERTS, "n_shared_experts": 1}
    return {name: fallbacks.get(name) if value is None else value for name, value in fields.items()}


def _without_derived(kind: Any, fields: Fields, small: Fields) -> Fields:
    """Leave out each size that the config's class derives from the others, to derive it anew."""

    def derived(name: str, given: Fields) -> Any:
        others = {key: copy.deepcopy(value) for key, value in given.items() if key != name}
        try:
            return getattr(kind(**others), name)
        except Exception:  # each class has its own way to say that it needs the field
            return None

    for name, value in fields.items():
        if type(value) is int and value > HEADS and derived(name, fields) == value:
            follows = derived(name, small)
            if type(follows) is int and follows < value:
                small = {key: each for key, each in small.items() if key != name}
    return small
