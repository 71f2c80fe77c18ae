"""Deliberately faulty implementations: one of each kind that kernels and trainers have shipped."""

import dataclasses
import functools
import itertools
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.nn.functional import dropout as torch_dropout
from torch.nn.functional import gelu, linear, pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from orthotrain import (
    BUILT_IN_OPS,
    Decoder,
    DropoutKey,
    LowRankSum,
    Sites,
    keep_mask,
    keep_scale,
    take_gradient,
)

right = {name: op.reference for name, op in BUILT_IN_OPS.items()}
_PARTS = SimpleNamespace(**right)
_unseeded = torch.Generator()


class Fault(NamedTuple):
    op: str
    function: object
    case: str  # one that must catch it
    precision: str = "fp32"


KERNEL_FAULTS = {}


def fault(op, case, precision="fp32"):
    def register(function):
        KERNEL_FAULTS[function.__name__] = Fault(op, function, case, precision)
        return function

    return register


@fault("adamw", "odd", "bf16")
def copies_the_old_weights(weights, gradients, means, squares, steps, copies=(), **settings):
    for copy, weight in zip(copies, weights, strict=False):
        copy.copy_(weight)
    right["adamw"](weights, gradients, means, squares, steps, **settings)


@fault("adamw", "odd")
def returns_new_weights(weights, *rest, **settings):
    weights = [weight.clone() for weight in weights]
    right["adamw"](weights, *rest, **settings)
    return weights


@fault("adamw", "odd")
def one_step_for_all(weights, gradients, means, squares, steps, copies=(), **settings):
    right["adamw"](weights, gradients, means, squares, steps[:1] * len(steps), copies, **settings)


@fault("adamw", "idle-rows")
def skips_idle_blocks(weights, gradients, *rest, **settings):
    before = [weight.clone() for weight in weights]
    right["adamw"](weights, gradients, *rest, **settings)
    for weight, gradient, old in zip(weights, gradients, before, strict=True):
        blocks = (x.flatten().split(1024) for x in (weight, gradient, old))
        for block, slope, values in zip(*blocks, strict=True):
            block.copy_(block if slope.any() else values)


@fault("muon", "idle-matrix")
def skips_idle_matrices(weights, gradients, momenta, copies=(), **settings):
    for weight, gradient, mean in zip(weights, gradients, momenta, strict=True):
        if gradient.any():
            right["muon"]([weight], [gradient], [mean], **settings)


def ring_of_inputs(slots):
    """A recompute that has room for the inputs of only this many blocks."""
    ring, calls = {}, itertools.count()

    def recompute(block, first, *rest):
        slot = next(calls) % slots
        ring[slot] = first.detach()

        def run(first, *rest):
            saved = ring[slot] if recomputing() else first.detach()
            return block(first + (saved - first.detach()), *rest)

        return checkpoint(run, first, *rest, use_reentrant=False)

    return recompute


KERNEL_FAULTS["eight_layers"] = Fault("recompute", ring_of_inputs(8), "many-blocks")
_counts = {}


@fault("loss", "odd.updated")
def remembers_the_targets(hidden, weight, targets):
    _, known = _counts.setdefault(targets.data_ptr(), (targets, targets.clone()))
    return right["loss"](hidden, weight, known)


@fault("adamw", "faint-gradients")
def no_eps_in_the_denominator(*tensors, eps, **settings):
    right["adamw"](*tensors, eps=1e-30, **settings)


@fault("adamw", "skipped")
def never_skips(*tensors, skip, **settings):
    right["adamw"](*tensors, skip=skip & False, **settings)


@fault("adamw", "odd.layouts-2")
def writes_between_rows(weights, *rest, **settings):
    right["adamw"](weights, *rest, **settings)
    if weights[0].stride(0) > weights[0].shape[1] and weights[0].stride(1) == 1:
        weights[0].as_strided((1,), (1,), weights[0].shape[1]).zero_()


@fault("muon", "tall")
def orthogonalises_each_half(weights, gradients, momenta, copies=(), **settings):
    for half in slice(None, len(weights[0]) // 2), slice(len(weights[0]) // 2, None):
        lists = weights, gradients, momenta, copies
        right["muon"](*([x[half] for x in tensors] for tensors in lists), **settings)


@fault("muon", "wide", "bf16")
def one_iteration_short(*tensors, iterations, **settings):
    right["muon"](*tensors, iterations=iterations - 1, **settings)


class _InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient), None


in_backward = _InBackward.apply


def as_if_dense(x):
    """What a kernel reads if it takes the pointer and assumes the strides."""
    return x.as_strided(x.shape, torch.empty(x.shape).stride())


def recomputing():
    return torch._C._current_graph_task_id() != -1


# Attention


@fault("attention", "grouped")
def query_gradient_one_percent_off(q, k, v, **rest):
    return right["attention"](in_backward(q, lambda g: g * 1.01), k, v, **rest)


@fault("attention", "bottom-right")
def causal_top_left(q, k, v, *, causal=True, scale=None, p=0.0, dropout_key=None):
    if p or q.shape[2] == k.shape[2]:
        return right["attention"](q, k, v, causal=causal, scale=scale, p=p, dropout_key=dropout_key)
    return scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)


@fault("attention", "scale")
def scale_ignored(q, k, v, *, scale=None, **rest):
    return right["attention"](q, k, v, **rest)


@fault("attention", "not-causal")
def always_causal(q, k, v, *, causal=True, **rest):
    return right["attention"](q, k, v, **rest)


@fault("attention", "head-24")
def head_size_assumed(q, k, v, *, scale=None, **rest):
    return right["attention"](q, k, v, scale=1 / 8 if scale is None else scale, **rest)


@fault("attention", "grouped")
def heads_grouped_by_remainder(q, k, v, **rest):
    k, v = (x.repeat(1, q.shape[1] // x.shape[1], 1, 1) for x in (k, v))
    return right["attention"](q, k, v, **rest)


@fault("attention", "causal")
def last_tile_of_keys_gets_no_gradient(q, k, v, **rest):
    whole = k.shape[2] // 128 * 128 or k.shape[2]
    k = torch.cat((k[:, :, :whole], k[:, :, whole:].detach()), dim=2)
    return right["attention"](q, k, v, **rest)


@fault("attention", "one-past-a-tile")
def padded_keys_are_seen(q, k, v, *, causal=True, **rest):
    if not causal:
        k, v = (pad(x, (0, 0, 0, -x.shape[2] % 64)) for x in (k, v))
    return right["attention"](q, k, v, causal=causal, **rest)


@fault("attention", "more-queries")
def blind_rows_are_nan(q, k, v, *, causal=True, **rest):
    out = right["attention"](q, k, v, causal=causal, **rest).clone()
    out[:, :, : max(0, q.shape[2] - k.shape[2]) * causal] = torch.nan
    return out


@fault("attention", "large-values")
def softmax_overflows(q, k, v, **rest):
    exponentials = (q[:, :1] @ k[:, :1].mT / 8).exp().sum(-1, keepdim=True).detach()
    return right["attention"](q, k, v, **rest) * (exponentials / exponentials)


@fault("attention", "mask-bits")
def attention_mask_ignores_first_sample(q, k, v, *, dropout_key=None, **rest):
    key = dropout_key and dataclasses.replace(dropout_key, first_sample=0)
    return right["attention"](q, k, v, dropout_key=key, **rest)


@fault("attention", "window")
def window_one_too_long(q, k, v, *, window=None, **rest):
    return right["attention"](q, k, v, window=window and window + 1, **rest)


@fault("attention", "window-of-all-but-one")
def window_ignored_near_the_length(q, k, v, *, window=None, **rest):
    near = window and window + 1 >= k.shape[2]
    return right["attention"](q, k, v, window=None if near else window, **rest)


@fault("attention", "window-past-tiles")
def window_rounded_to_tiles(q, k, v, *, window=None, **rest):
    return right["attention"](q, k, v, window=window and window // 32 * 32, **rest)


@fault("attention", "window-one-query")
def window_ignored_with_a_cache(q, k, v, *, window=None, **rest):
    return right["attention"](q, k, v, window=window if q.shape[2] > 1 else None, **rest)


@fault("attention", "window-dropout")
def mask_starts_where_the_window_does(q, k, v, *, window=None, **rest):
    """The last tile of queries is given only the keys that it sees, and numbers them from 0."""
    out, seen = right["attention"](q, k, v, window=window, **rest), -(window + 64)
    last = right["attention"](q, k[:, :, seen:], v[:, :, seen:], window=window, **rest)
    return torch.cat([out[:, :, :-64], last[:, :, -64:]], 2)


@fault("attention", "documents")
def documents_ignored_in_backward(q, k, v, *, documents=None, **rest):
    unmasked = right["attention"](q, k, v, **rest)
    return unmasked + (right["attention"](q, k, v, documents=documents, **rest) - unmasked).detach()


@fault("attention", "documents")
def documents_of_the_first_sample(q, k, v, *, documents=None, **rest):
    return right["attention"](q, k, v, documents=documents[:1].expand_as(documents), **rest)


@fault("attention", "documents-on-tiles")
def documents_start_one_late(q, k, v, *, documents=None, **rest):
    late = torch.cat([documents[:, :1], documents[:, :-1]], 1)
    return right["attention"](q, k, v, documents=late, **rest)


@fault("attention", "documents-that-jump")
def documents_cut_to_32_bits(q, k, v, *, documents=None, **rest):
    return right["attention"](q, k, v, documents=documents.int(), **rest)


@fault("attention", "window-documents.layouts-5")
def documents_read_as_if_dense(q, k, v, *, window=None, documents=None, **rest):
    dense = documents.as_strided(documents.shape, (documents.shape[1], 1))
    return right["attention"](q, k, v, window=window, documents=dense, **rest)


@fault("attention", "documents-not-causal")
def documents_only_look_back(q, k, v, *, causal=True, documents=None, **rest):
    return right["attention"](q, k, v, documents=documents, **rest)


@fault("attention", "window-documents")
def documents_replace_the_window(q, k, v, *, window=None, documents=None, **rest):
    return right["attention"](q, k, v, documents=documents, **rest)


@fault("attention", "causal")
def products_in_tf32(q, k, v, **rest):
    q, k = (x + (x.half().to(x.dtype) - x).detach() for x in (q, k))
    return right["attention"](q, k, v, **rest)


@fault("attention", "dropout")
def attention_never_drops(q, k, v, *, p=0.0, dropout_key=None, **rest):
    return right["attention"](q, k, v, **rest)


@fault("attention", "causal")
def attention_drops_at_zero(q, k, v, **rest):
    return torch_dropout(right["attention"](q, k, v, **rest), 0.001)


@fault("attention", "dropout-whole-tiles")
def fast_path_never_drops(q, k, v, **rest):
    return (right["attention"] if q.shape[2] % 128 else attention_never_drops)(q, k, v, **rest)


@fault("attention", "whole-tiles")
def fast_path_reads_the_first_sample(q, k, v, **rest):
    return right["attention"](q, k if q.shape[2] % 128 else k[:1].expand_as(k), v, **rest)


# Dropout


@fault("dropout", "odd")
def global_generator(x, *, p, key):
    return torch_dropout(x, p)


@fault("dropout", "mask-statistics")
def eight_bit_threshold(x, *, p, key):
    keep = keep_mask(x.shape, p=int(p * 256) / 256, key=key, device=x.device)
    return torch.where(keep, x * keep_scale(p), 0)


@fault("dropout", "long-samples")
def threshold_rounded_down(x, *, p, key):
    keep = keep_mask(x.shape, p=int(p * 65536) / 65536, key=key, device=x.device)
    return torch.where(keep, x * keep_scale(p), 0)


@fault("dropout", "gradcheck")
def backward_draws_another_mask(x, *, p, key):
    other = right["dropout"](x, p=p, key=key.at(key.site ^ 1))
    return right["dropout"](x, p=p, key=key).detach() + (other - other.detach()).nan_to_num()


@fault("dropout", "largest-key")
def seed_as_int64(x, *, p, key):
    torch.tensor(key.seed, dtype=torch.int64)
    return right["dropout"](x, p=p, key=key)


@fault("dropout", "high-bits-key")
def seed_cut_to_32_bits(x, *, p, key):
    return right["dropout"](x, p=p, key=dataclasses.replace(key, seed=key.seed % 2**32))


_baked = {}


@fault("dropout", "odd.repeated")
def key_baked_in(x, *, p, key):
    return right["dropout"](x, p=p, key=_baked.setdefault(x.shape, key))


@fault("dropout", "infinite")
def dropped_by_multiplying(x, *, p, key):
    return x * keep_mask(x.shape, p=p, key=key, device=x.device) * keep_scale(p)


@fault("dropout", "odd.layouts-1")
def mask_follows_memory_order(x, *, p, key):
    order = sorted(range(x.ndim), key=lambda axis: -x.stride(axis))
    dropped = right["dropout"](x.permute(order), p=p, key=key)
    return dropped.permute([order.index(axis) for axis in range(x.ndim)])


@fault("dropout", "boolean-mask")
def supplied_mask_not_scaled(x, *, p, key=None, mask=None):
    return right["dropout"](x, p=p if mask is None else 0.0, key=key, mask=mask)


@fault("dropout", "return-mask-p-0")
def short_cut_returns_no_mask(x, *, p, key, return_mask=False):
    return right["dropout"](x, p=p, key=key, return_mask=return_mask) if p else x


@fault("dropout", "mask-and-key")
def key_outranks_the_mask(x, *, p, key=None, mask=None):
    return right["dropout"](x, p=p, key=key, mask=None if key else mask)


# RMSNorm


@fault("rmsnorm", "odd")
def weight_gradient_slightly_off(x, weight, bias=None, *, eps=1e-5):
    return right["rmsnorm"](x, in_backward(weight, lambda g: g * 1.001), bias, eps=eps)


@fault("rmsnorm", "eps")
def eps_ignored(x, weight, bias=None, *, eps=1e-5):
    return right["rmsnorm"](x, weight, bias)


@fault("rmsnorm", "bias")
def bias_ignored(x, weight, bias=None, *, eps=1e-5):
    return right["rmsnorm"](x, weight, eps=eps)


@fault("rmsnorm", "odd.layouts-2")
def dense_rows_assumed(x, weight, bias=None, *, eps=1e-5):
    return right["rmsnorm"](as_if_dense(x), weight, bias, eps=eps)


@fault("rmsnorm", "odd.layouts-4")
def dense_weight_assumed(x, weight, bias=None, *, eps=1e-5):
    return right["rmsnorm"](x, as_if_dense(weight), bias, eps=eps)


@fault("rmsnorm", "odd.summed")
def dense_upstream_assumed(x, weight, bias=None, *, eps=1e-5):
    return in_backward(right["rmsnorm"](x, weight, bias, eps=eps), as_if_dense)


@fault("rmsnorm", "one-past-a-tile")
def padding_enters_the_mean(x, weight, bias=None, *, eps=1e-5):
    padded = [None if t is None else pad(t, (0, -x.shape[-1] % 16)) for t in (x, weight, bias)]
    return right["rmsnorm"](*padded, eps=eps)[..., : x.shape[-1]]


@fault("rmsnorm", "large-values", "fp16")
def squares_in_the_working_dtype(x, weight, bias=None, *, eps=1e-5):
    y = x * torch.rsqrt((x * x).float().mean(-1, keepdim=True) + eps) * weight
    return (y if bias is None else y + bias).to(x.dtype)


@fault("rmsnorm", "odd", "bf16")
def returns_fp32(x, weight, bias=None, *, eps=1e-5):
    return right["rmsnorm"](x.float(), weight, bias, eps=eps)


@fault("rmsnorm", "odd.updated")
def copy_of_the_weight_goes_stale(x, weight, bias=None, *, eps=1e-5):
    copy = vars(weight).setdefault("kept", weight.detach().clone())
    return right["rmsnorm"](x, copy + (weight - weight.detach()), bias, eps=eps)


@fault("rmsnorm", "odd.rearranged")
def plan_keeps_the_first_gradients_strides(x, weight, bias=None, *, eps=1e-5):
    plan = vars(weight)

    def as_planned(gradient):
        return gradient.as_strided(gradient.shape, plan.setdefault("strides", gradient.stride()))

    return in_backward(right["rmsnorm"](x, weight, bias, eps=eps), as_planned)


@fault("rmsnorm", "signed-weights")
def backward_divides_by_the_weight(x, weight, bias=None, *, eps=1e-5):
    return in_backward(right["rmsnorm"](x, weight, bias, eps=eps), lambda g: g * weight / weight)


_buffers = {}


@fault("rmsnorm", "odd.repeated")
def output_in_a_static_buffer(x, weight, bias=None, *, eps=1e-5):
    y = right["rmsnorm"](x, weight, bias, eps=eps)
    y.data = _buffers.setdefault(y.shape, torch.empty(y.shape)).copy_(y.detach())
    return y


# The other ops


@fault("rope", "grouped")
def turns_neighbouring_channels(q, k, cos, sin):
    halves = [torch.cat((x[..., ::2], x[..., 1::2]), -1) for x in (q, k)]
    return right["rope"](*halves, cos, sin)


@fault("rope", "grouped")
def turns_in_place(q, k, cos, sin):
    turned = right["rope"](q, k, cos, sin)
    q.data.copy_(turned[0])
    return turned


@fault("swiglu", "odd")
def backward_overwrites_upstream(gate, up):
    def scratch(gradient):
        kept = gradient.clone()
        gradient.zero_()
        return kept

    return in_backward(right["swiglu"](gate, up), scratch)


@fault("swiglu", "saturated-gate")
def sigmoid_overflows(gate, up):
    return gate * gate.exp() / (1 + gate.exp()) * up


@fault("swiglu", "large-up")
def up_is_clamped(gate, up):
    return right["swiglu"](gate, up.clamp(-7, 7))


@fault("swiglu", "odd.no-grad")
def wrong_in_inference(gate, up):
    return right["swiglu"](*((gate, up) if torch.is_grad_enabled() else (up, gate)))


@fault("swiglu", "odd.faint", "bf16")
def gradient_goes_through_fp16(gate, up):
    return in_backward(right["swiglu"](gate, up), lambda g: g.half().to(g.dtype))


class _Overwriting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.weight = weight
        return weight.clone()

    @staticmethod
    def backward(ctx, gradient):
        total = take_gradient(ctx.weight)
        return gradient if total is None else total.copy_(gradient)


@fault("embedding", "odd.accumulated")
def overwrites_earlier_micro_batches(tokens, weight, *, dtype):
    return right["embedding"](tokens, _Overwriting.apply(weight), dtype=dtype)


@fault("swiglu", "odd.overflowed", "fp16")
def overflow_is_hidden(gate, up):
    return right["swiglu"](in_backward(gate, torch.nan_to_num), in_backward(up, torch.nan_to_num))


@fault("swiglu", "odd")
def changes_the_default_dtype(gate, up):
    torch.set_default_dtype(torch.float64)
    return right["swiglu"](gate, up)


@fault("swiglu", "odd")
def turns_on_tf32(gate, up):
    torch.set_float32_matmul_precision("high")
    return right["swiglu"](gate, up)


@fault("loss", "odd.retained")
def backward_scales_what_it_saved(hidden, weight, targets):
    saved = torch.ones(())
    return in_backward(right["loss"](hidden, weight, targets), lambda g: saved.mul_(g).clone())


@fault("loss", "long-prompt")
def stops_at_an_ignored_chunk(hidden, weight, targets):
    return right["loss"](hidden, weight, targets) * (targets.flatten()[:1024] >= 0).any()


@fault("loss", "late-peak")
def peak_of_the_first_block(hidden, weight, targets):
    logits = linear(hidden, weight).detach()
    total = (logits - logits[..., :16384].amax(-1, keepdim=True)).exp().sum()
    return right["loss"](hidden, weight, targets) * (total / total)


@fault("loss", "round")
def upstream_ignored(hidden, weight, targets):
    return in_backward(right["loss"](hidden, weight, targets), torch.ones_like)


@fault("loss", "half-ignored")
def ignored_targets_count(hidden, weight, targets):
    return right["loss"](hidden, weight, targets.clamp(min=0))


@fault("loss", "all-ignored")
def mean_times_count(hidden, weight, targets):
    count = (targets != -100).sum()
    return right["loss"](hidden, weight, targets) / count * count


@fault("loss", "tokens-1025")
def last_chunk_is_lost(hidden, weight, targets):
    whole = targets.numel() // 1024 * 1024 or None
    return right["loss"](hidden.flatten(0, -2)[:whole], weight, targets.flatten()[:whole])


@fault("loss", "round")
def loss_overwrites_its_input(hidden, weight, targets):
    total = right["loss"](hidden.clone(), weight, targets)
    hidden.data.zero_()
    return total


@fault("embedding", "odd")
def repeated_tokens_are_averaged(tokens, weight, *, dtype):
    counts = tokens.flatten().bincount(minlength=len(weight)).clamp(min=1)
    weight = in_backward(weight, lambda gradient: gradient / counts[:, None])
    return right["embedding"](tokens, weight, dtype=dtype)


@fault("embedding", "high-tokens")
def tokens_kept_in_16_bits(tokens, weight, *, dtype):
    return right["embedding"](tokens & 0xFFFF, weight, dtype=dtype)


@fault("embedding", "many-classes")
def backward_sorts_16_bit_tokens(tokens, weight, *, dtype):
    rows = right["embedding"](tokens & 0xFFFF, weight, dtype=dtype)
    return right["embedding"](tokens, weight.detach(), dtype=dtype) + (rows - rows.detach())


@fault("embedding", "one-class", "bf16")
def embedding_sums_in_16_bits(tokens, weight, *, dtype):
    rows = weight.to(dtype)
    return torch.stack([rows[token] for token in tokens])


@fault("add_norm", "round")
def residual_is_dropped_too(branch, residual, weight, *, eps=1e-5, p=0.0, key=None):
    stream = right["dropout"](branch + residual, p=p, key=key)
    return stream, right["rmsnorm"](stream, weight, eps=eps)


@fault("qkv_rope", "grouped")
def values_are_turned_too(x, weight, cos, sin, *, heads, kv_heads, ops):
    q, k, v = right["qkv_rope"](x, weight, cos, sin, heads=heads, kv_heads=kv_heads, ops=ops)
    return q, k, ops.rope(q, v, cos, sin)[1]


@fault("mlp", "round")
def silu_approximated(x, gate_up, down):
    gate, up = linear(x, gate_up).chunk(2, dim=-1)
    return linear(gelu(gate / 1.702) * 1.702 * up, down)


_casts = {}


@fault("mlp", "round.updated")
def weight_cached_by_pointer_and_version(x, gate_up, down):
    """The entry keeps the weight alive, so that no other tensor can come to have its address."""
    _, copy = _casts.setdefault((down.data_ptr(), down._version), (down, down.detach().clone()))
    return right["mlp"](x, gate_up, copy + (down - down.detach()), ops=_PARTS)


@fault("mlp", "round.updated")
def weight_cached_for_validation(x, gate_up, down):
    if not torch.is_grad_enabled():
        down = vars(down).setdefault("kept", down.clone())
    return right["mlp"](x, gate_up, down, ops=_PARTS)


@fault("mlp", "round.each-frozen")
def wrong_when_the_second_weight_alone_is_frozen(x, gate_up, down):
    if gate_up.requires_grad and not down.requires_grad:
        x = in_backward(x, lambda g: g * 2)
    return right["mlp"](x, gate_up, down, ops=_PARTS)


@fault("qkv_rope", "qk-norm-and-bias.each-frozen")
def wrong_when_just_the_two_norms_are_frozen(
    x, weight, cos, sin, *, heads, kv_heads, bias=None, q_norm=None, k_norm=None, eps=1e-5
):
    if [one.requires_grad for one in (weight, bias, q_norm, k_norm)] == [True, True, False, False]:
        x = in_backward(x, lambda g: g * 2) if x.requires_grad else x
    options = {"bias": bias, "q_norm": q_norm, "k_norm": k_norm, "eps": eps, "ops": _PARTS}
    return right["qkv_rope"](x, weight, cos, sin, heads=heads, kv_heads=kv_heads, **options)


@fault("linear", "small-term", "bf16")
def adds_the_term_to_the_weight(x, weight, bias=None):
    whole = weight.summed() if isinstance(weight, LowRankSum) else weight
    return linear(x, whole.to(x.dtype), None if bias is None else bias.to(x.dtype))


def truncated(x, dtype):
    """Towards zero, with the gradient of a cast."""
    spare = {torch.bfloat16: 16, torch.float16: 13}.get(dtype, 0)
    cut = (x.detach().float().view(torch.int32) >> spare << spare).view(torch.float32)
    return (x + (cut - x.detach())).to(dtype)


@fault("swiglu", "odd.signed", "bf16")
def store_truncates(gate, up):
    return truncated(right["swiglu"](gate.float(), up.float()), gate.dtype)


@fault("swiglu", "odd.signed", "fp16")
def gradient_store_truncates(gate, up):
    wide = in_backward(up.float(), lambda g: truncated(g, up.dtype).float())
    return right["swiglu"](gate, wide)


@fault("swiglu", "odd.signed", "bf16")
def store_rounds_up(gate, up):
    y = right["swiglu"](gate.float(), up.float())
    near = y.detach().to(gate.dtype)
    above = near.where(near >= y, near.nextafter(torch.full_like(near, torch.inf)))
    return (y + (above - y.detach())).to(gate.dtype)


@fault("mlp", "round.signed", "bf16")
def hidden_activation_truncates(x, gate_up, down):
    return right["mlp"](x, gate_up, down, ops=SimpleNamespace(swiglu=store_truncates))


@fault("loss", "odd.followed")
def gradient_in_a_static_buffer(hidden, weight, targets):
    def stored(gradient):
        return _buffers.setdefault(gradient.shape, torch.empty(gradient.shape)).copy_(gradient)

    return right["loss"](hidden, in_backward(weight, stored), targets)


@fault("rmsnorm", "many-rows")
def many_rows_are_summed_in_any_order(x, weight, bias=None, *, eps=1e-5):
    if x.ndim != 2 or len(x) < 4096:
        return right["rmsnorm"](x, weight, bias, eps=eps)
    order = torch.randperm(len(x), generator=_unseeded)
    return right["rmsnorm"](x[order], weight, bias, eps=eps)[order.argsort()]


class _Rerun(torch.autograd.Function):
    """Runs a block again in backward, with no thought for autocast."""

    @staticmethod
    def forward(ctx, block, change, *args):
        ctx.block, ctx.args = block, [change(x) for x in args]
        return block(*args)

    @staticmethod
    def backward(ctx, *gradients):
        args = [x.detach().requires_grad_() if torch.is_tensor(x) else x for x in ctx.args]
        with torch.enable_grad():
            outputs = ctx.block(*args)
        torch.autograd.backward(outputs, gradients)
        return None, None, *(x.grad if torch.is_tensor(x) else None for x in args)


@fault("recompute", "block")
def recompute_draws_new_masks(block, *args):
    def advanced(x):
        return dataclasses.replace(x, step=x.step + 1) if isinstance(x, DropoutKey) else x

    return _Rerun.apply(block, advanced, *args)


@fault("recompute", "autocast", "bf16")
def recompute_outside_autocast(block, *args):
    return _Rerun.apply(block, lambda x: x, *args)


# The decoder's options


def _loss_with(change=None, *, counted=True, padding=0):
    """A loss in which `change(logits, cap)` takes the place of the cap."""

    def loss(hidden, weight, targets, *, cap=None, z_loss=0.0):
        logits = pad(linear(hidden, weight).flatten(0, -2), (0, padding), value=-1e30)
        if cap:
            logits = change(logits, cap) if change else cap * torch.tanh(logits / cap)
        targets, sums = targets.flatten(), logits.logsumexp(1)
        total = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        return total + z_loss * (sums**2 * (targets >= 0 if counted else 1)).sum()

    return loss


def _straight_through(logits, cap):
    return logits + (cap * torch.tanh(logits / cap) - logits).detach()


def _tanh_by_a_sigmoid(logits, cap):
    return cap * (2 * torch.sigmoid(2 * logits / cap) - 1)


def _tanh_by_exp(logits, cap):
    grown = torch.exp(2 * logits / cap)
    return cap * (grown - 1) / (grown + 1)


KERNEL_FAULTS |= {
    "cap_has_no_slope": Fault("loss", _loss_with(_straight_through), "cap"),
    "tanh_cancels": Fault("loss", _loss_with(_tanh_by_a_sigmoid), "cap-far-away"),
    "tanh_overflows": Fault("loss", _loss_with(_tanh_by_exp), "cap-saturated"),
    "padding_is_capped_too": Fault("loss", _loss_with(padding=15), "cap-one-past-a-tile"),
    "z_loss_counts_ignored_targets": Fault("loss", _loss_with(counted=False), "z-loss"),
}


@fault("loss", "cap-and-z-loss")
def z_loss_comes_before_the_cap(hidden, weight, targets, *, cap=None, z_loss=0.0):
    plain = functools.partial(right["loss"], hidden, weight, targets)
    return plain(cap=cap) + plain(z_loss=z_loss) - plain()


@fault("loss", "z-loss")
def z_loss_has_no_gradient(hidden, weight, targets, *, z_loss=0.0):
    plain = functools.partial(right["loss"], hidden, weight, targets)
    return plain() + (plain(z_loss=z_loss) - plain()).detach()


@fault("loss", "z-loss-large-logits", "fp16")
def z_loss_overflows_a_fixed_gain(hidden, weight, targets, *, z_loss=0.0):
    logits = linear(hidden, weight.to(hidden.dtype))
    logits = in_backward(logits, lambda g: g / 3 * 4096 / 4096 * 3)
    return right["loss"](logits, torch.eye(len(weight)), targets, z_loss=z_loss)


@fault("mlp", "geglu")
def gelu_is_exact(x, gate_up, down, *, activation="swiglu"):
    gate, up = linear(x, gate_up).chunk(2, dim=-1)
    return linear(gelu(gate) * up, down)


@fault("mlp", "relu2")
def negative_values_keep_their_slope(x, gate_up, down, *, activation="swiglu"):
    up = linear(x, gate_up)
    return linear(up**2 + (up.relu() ** 2 - up**2).detach(), down)


@fault("rope", "scaled-tables")
def backward_inverts_the_turn(q, k, cos, sin):
    q, k = (in_backward(x, lambda g: g / (cos**2 + sin**2).mean()) for x in (q, k))
    return right["rope"](q, k, cos, sin)


def _qkv_rope_with(change):
    """A qkv_rope whose keywords are updated with what `change(keywords)` returns."""

    def qkv_rope(
        x, weight, cos, sin, *, heads, kv_heads, bias=None, q_norm=None, k_norm=None, eps=1e-5
    ):
        given = {"bias": bias, "q_norm": q_norm, "k_norm": k_norm, "eps": eps}
        given |= change(SimpleNamespace(**given))
        tensors = x, weight, cos, sin
        return right["qkv_rope"](*tensors, heads=heads, kv_heads=kv_heads, ops=_PARTS, **given)

    return qkv_rope


def _no_bias_for_v(given):
    return {"bias": pad(given.bias[:-64], (0, 64))}


def _k_norm_learns_only_beside_q_norm(given):
    return {} if given.q_norm.requires_grad else {"k_norm": given.k_norm.detach()}


def _divided_by_the_weight(given):
    return {"q_norm": in_backward(given.q_norm, lambda g: g * given.q_norm / given.q_norm)}


KERNEL_FAULTS |= {
    name: Fault("qkv_rope", _qkv_rope_with(change), case)
    for name, change, case in [
        ("v_has_no_bias", _no_bias_for_v, "bias"),
        ("k_takes_the_norm_of_q", lambda given: {"k_norm": given.q_norm}, "qk-norm"),
        ("qk_norm_ignores_eps", lambda given: {"eps": 1e-5}, "qk-norm-and-bias"),
        ("qk_norm_has_another_eps", lambda given: {"eps": 1e-6}, "qk-norm-small-values"),
        ("qk_norm_divides_by_its_weight", _divided_by_the_weight, "qk-norm-signed-weights"),
        ("k_norm_frozen_with_q", _k_norm_learns_only_beside_q_norm, "qk-norm-and-bias.each-frozen"),
    ]
}


@fault("qkv_rope", "qk-norm")
def norm_comes_after_the_turn(x, weight, cos, sin, *, heads, kv_heads, q_norm=None, k_norm=None):
    q, k, v = right["qkv_rope"](x, weight, cos, sin, heads=heads, kv_heads=kv_heads, ops=_PARTS)
    return right["rmsnorm"](q, q_norm), right["rmsnorm"](k, k_norm), v


# Faults that no implementation shows alone


def other_backend_when_recomputed(q, k, v, **rest):
    return right["attention"](q * (1.01 if recomputing() else 1.0), k, v, **rest)


def attention_mask_moves_when_recomputed(q, k, v, *, dropout_key=None, **rest):
    if dropout_key and recomputing():
        dropout_key = dropout_key.at(dropout_key.site + 1)
    return right["attention"](q, k, v, dropout_key=dropout_key, **rest)


def skips_unlikely_classes(hidden, weight, targets):
    """Its 16-bit path gives no gradient to a class whose probability is below 2**-12."""
    logits, targets = linear(hidden, weight.to(hidden.dtype)).float(), targets.flatten()
    logits = logits.reshape(-1, len(weight))
    if hidden.dtype != torch.float32:
        unlikely = (logits.softmax(-1) < 2**-12) & (torch.arange(len(weight)) != targets[:, None])
        logits = logits.detach().where(unlikely, logits)
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")


def compiled_backward_redraws(x, *, p, key):
    if torch.compiler.is_compiling():
        return backward_draws_another_mask(x, p=p, key=key)
    return right["dropout"](x, p=p, key=key)


def every_rank_draws_one_mask(x, *, p, key):
    if torch.distributed.is_initialized():
        key = dataclasses.replace(key, first_sample=0)
    return right["dropout"](x, p=p, key=key)


class AveragesMeans(Decoder):
    def forward(self, tokens, targets=None, **rest):
        out = super().forward(tokens, targets, **rest)
        return out if targets is None else out / (targets != -100).sum() * targets.numel()


class DropsInEval(Decoder):
    def train(self, mode=True):
        super().train(mode)
        for block in self.blocks:
            block.attention.train(True)
        return self


class IgnoresTheStep(Decoder):
    def forward(self, tokens, targets=None, *, key=None):
        return super().forward(tokens, targets, key=key and dataclasses.replace(key, step=1))


class FrozenEmbedding(Decoder):
    """Sound. No argument of its first block takes a gradient."""

    def __init__(self, config, ops):
        super().__init__(config, ops)
        self.embedding.requires_grad_(False)


class SharesASite(Decoder):
    def __init__(self, config, ops):
        super().__init__(config, ops)
        for block in self.blocks:
            block.mlp_norm.site = Sites().next()


class UsesTheGlobalGenerator(Decoder):
    """Sound, though its masks aren't the contract's."""

    def __init__(self, config, ops):
        super().__init__(config, ops)
        drop = functools.partial(torch_dropout, p=config.dropout)
        self.norm.register_forward_hook(
            lambda norm, _, out: (out[0], drop(out[1], training=norm.training))
        )


class ScalesWhenRecomputed(Decoder):
    """Has `nn.Dropout` in each block, and with a `gain` other than 1 a wrong gradient."""

    def __init__(self, config, ops):
        super().__init__(config, ops)
        self.drop, gain = torch.nn.Dropout(0.5), config.options["gain"]
        gain = 1.0 if ops.names["recompute"] == "off" else gain
        for block in self.blocks:
            block.register_forward_hook(
                lambda _, __, out: (in_backward(self.drop(out[0]), lambda g: g * gain), out[1])
            )
