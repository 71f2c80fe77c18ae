"""Correct implementations that round differently from the references."""

import math

import torch
from torch.nn import functional
from torch.nn.functional import gelu, silu
from torch.utils.checkpoint import checkpoint

from orthotrain import (
    BUILT_IN_OPS,
    Implementation,
    LowRankSum,
    attention_keep_mask,
    keep_mask,
    keep_scale,
)


class _KernelLikeAttention(torch.autograd.Function):
    """Rounds as GPU flash kernels do: P, dS and the saved output are in the working dtype."""

    @staticmethod
    def forward(ctx, q, k, v, seen, factors, scale):
        scores = (q.float() @ k.float().mT * (scale / math.log(2))).masked_fill(~seen, -torch.inf)
        top = scores.amax(-1, keepdim=True).nan_to_num(neginf=0)
        weights = (scores - top).exp2()
        total = weights.sum(-1, keepdim=True).clamp(min=1)
        out = ((weights * factors).to(q.dtype).float() @ v.float() / total).to(q.dtype)
        ctx.save_for_backward(q, k, v, out, (scores - (top + total.log2())).exp2(), factors)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx, upstream):
        dtype, upstream = upstream.dtype, upstream.float()
        q, k, v, out, weights, factors = (x.float() for x in ctx.saved_tensors)
        mean = (upstream * out).sum(-1, keepdim=True)
        d_scores = (weights * (upstream @ v.mT * factors - mean)).to(dtype).float()
        dv = (weights * factors).to(dtype).float().mT @ upstream
        return d_scores @ k * ctx.scale, d_scores.mT @ q * ctx.scale, dv, None, None, None


def attention(q, k, v, *, causal=True, scale=None, p=0.0, dropout_key=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    queries, keys = q.shape[2], k.shape[2]
    seen = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if causal else keys)
    factors = torch.ones(())
    if p:
        factors = attention_keep_mask((*q.shape[:3], keys), p=p, key=dropout_key) * keep_scale(p)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    return _KernelLikeAttention.apply(q, k, v, seen, factors, scale)


def dropout(x, *, p, key):
    """Divides, by a 1 - p that is worked out in fp32."""
    kept = (1 - torch.tensor(p, dtype=torch.float32)) if p < 1 else 1
    return torch.where(keep_mask(x.shape, p=p, key=key), x.float() / kept, 0).to(x.dtype)


def rmsnorm(x, weight, bias=None, *, eps=1e-5):
    """Rounds before the weight, as Llama does, and sums from the other end."""
    squares = x.float().flip(-1).square().sum(-1, keepdim=True)
    y = (x.float() / (squares / x.shape[-1] + eps).sqrt()).to(x.dtype) * weight
    return (y if bias is None else y + bias).to(x.dtype)


def rope(q, k, cos, sin):
    """All in the working dtype."""
    cos, sin = (torch.cat((x, x), -1).to(q.dtype) for x in (cos, sin))
    half = q.shape[3] // 2
    return tuple(x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin for x in (q, k))


def swiglu(gate, up):
    return silu(gate) * up


def loss(hidden, weight, targets, *, cap=None, z_loss=0.0):
    """In chunks, through a log-sum-exp, with logits that stay in fp32."""
    total, weight = 0, weight.to(hidden.dtype).float()
    for rows, wanted in zip(
        hidden.flatten(0, -2).split(50), targets.flatten().split(50), strict=True
    ):
        logits = functional.linear(rows.float(), weight)
        logits = torch.tanh(logits * (1 / cap)) * cap if cap else logits
        picked = logits.gather(1, wanted.clamp(min=0)[:, None])[:, 0]
        sums = logits.logsumexp(1)
        total = total + ((sums - picked + z_loss * sums * sums) * (wanted >= 0)).sum()
    return total


def add_norm(branch, residual, weight, *, eps=1e-5, p=0.0, key=None):
    """Normalises the sum before it is rounded."""
    stream = residual.float() + (dropout(branch.float(), p=p, key=key) if p else branch.float())
    return stream.to(branch.dtype), rmsnorm(stream, weight, eps=eps).to(branch.dtype)


def qkv_rope(
    x, weight, cos, sin, *, heads, kv_heads, bias=None, q_norm=None, k_norm=None, eps=1e-5
):
    """Rounds once, at the end."""
    packed = functional.linear(x.float(), weight.float()) + (0 if bias is None else bias)
    packed = packed.unflatten(-1, (heads + 2 * kv_heads, -1))
    q, k, v = packed.transpose(1, 2).split([heads, kv_heads, kv_heads], dim=1)
    if q_norm is not None:
        q, k = rmsnorm(q, q_norm, eps=eps), rmsnorm(k, k_norm, eps=eps)
    return tuple(y.to(x.dtype) for y in (*rope(q, k, cos, sin), v))


def embedding(tokens, weight, *, dtype):
    """Its backward sums in fp32, and from the last token to the first."""
    rows = weight.float().index_select(0, tokens.flatten().flip(0)).flip(0)
    return rows.to(dtype).reshape(*tokens.shape, weight.shape[1])


def mlp(x, gate_up, down, *, activation="swiglu"):
    if activation == "relu2":
        up = functional.linear(x, gate_up.to(x.dtype))
        return functional.linear(up.relu() * up, down.to(x.dtype))
    gate, up = (functional.linear(x, half.to(x.dtype)) for half in gate_up.chunk(2))
    hidden = swiglu(gate, up) if activation == "swiglu" else gelu(gate, approximate="tanh") * up
    return functional.linear(hidden, down.to(x.dtype))


def recompute(block, *args):
    return checkpoint(block, *args, use_reentrant=True) if torch.is_grad_enabled() else block(*args)


def linear(x, weight, bias=None):
    """Both products are one sum, over the input and its narrow projection side by side."""
    if not isinstance(weight, LowRankSum):
        return functional.linear(x.float(), weight.to(x.dtype).float(), bias).to(x.dtype)
    base, a, spread = weight.base, weight.a, weight.spread()
    both = torch.cat((x, functional.linear(x, a.to(x.dtype))), -1).float()
    weights = torch.cat((base.to(x.dtype), spread.to(x.dtype)), 1).float()
    return functional.linear(both, weights, bias).to(x.dtype)


def adamw(weights, gradients, means, squares, steps, copies=(), *, lr, divisor, skip, **settings):
    """It rounds the betas to fp32 first, and multiplies by reciprocals."""
    beta1, beta2 = (torch.tensor(settings[name]) for name in ("beta1", "beta2"))
    tensors = zip(weights, gradients, means, squares, steps, strict=True)
    for weight, gradient, mean, square, step in () if skip else tensors:
        gradient = gradient * (1 / divisor)
        mean.mul_(beta1).add_((1 - beta1) * gradient)
        square.lerp_(gradient.square(), 1 - beta2)
        spread = (square * (1 / (1 - beta2**step))).sqrt() + settings["eps"]
        weight.mul_(1 - lr * settings["weight_decay"]).sub_(mean / spread * lr / (1 - beta1**step))
    for copy, weight in zip(copies, weights, strict=False):
        copy.copy_(weight)


def muon(weights, gradients, momenta, copies=(), *, lr, divisor, skip, dtype, **settings):
    """A matrix at a time, with its sums in reverse."""
    beta, (a, b, c) = settings["momentum"], settings["coefficients"]
    for weight, gradient, mean in () if skip else zip(weights, gradients, momenta, strict=True):
        mean.mul_(beta).add_((1 - beta) / divisor * gradient)
        x = beta * mean + (1 - beta) / divisor * gradient if settings["nesterov"] else mean
        tall = x.shape[0] > x.shape[1]
        x = (x / x.norm().clamp(min=1e-7)).to(dtype).float()
        x = (x.T if tall else x).flip(0, 1)
        for _ in range(settings["iterations"]):
            gram = (x @ x.T).to(dtype).float()
            x = (a * x + (b * gram + c * gram @ gram).to(dtype).float() @ x).to(dtype).float()
        x = (x.T if tall else x).flip(0, 1)
        weight.mul_(1 - lr * settings["weight_decay"]).sub_(lr * settings["scale"] * x)
    for copy, weight in zip(copies, weights, strict=False):
        copy.copy_(weight)


def muon_by_terms(weights, gradients, momenta, copies=(), *, lr, divisor, skip, dtype, **settings):
    """Rounds every term of the polynomial, and normalises after the cast, as Muon first did."""
    beta, (a, b, c) = settings["momentum"], settings["coefficients"]
    for weight, gradient, mean in () if skip else zip(weights, gradients, momenta, strict=True):
        mean.lerp_(gradient / divisor, 1 - beta)
        x = (gradient / divisor).lerp(mean, beta) if settings["nesterov"] else mean
        tall = x.shape[0] > x.shape[1]
        x = (x.T if tall else x).bfloat16()
        x = x / x.norm().clamp(min=1e-7)
        for _ in range(settings["iterations"]):
            gram = x @ x.T
            x = a * x + (b * gram + c * gram @ gram) @ x
        change = settings["scale"] * (x.T if tall else x).float()
        weight.mul_(1 - lr * settings["weight_decay"]).sub_(lr * change)
    for copy, weight in zip(copies, weights, strict=False):
        copy.copy_(weight)


def loss_by_sigmoid(hidden, weight, targets, *, cap=None, z_loss=0.0):
    """Its tanh cancels near 0, so it is sound only for a modest cap."""
    logits = functional.linear(hidden, weight.to(hidden.dtype)).float()
    logits = cap * (2 * torch.sigmoid(2 * logits / cap) - 1) if cap else logits
    return loss(logits, torch.eye(len(weight)), targets, z_loss=z_loss)


SOUND = [Implementation(op, "sound", globals()[op], low_rank=op == "linear") for op in BUILT_IN_OPS]
