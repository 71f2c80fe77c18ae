"""Bare functions beside their references: sound ones that round differently, and faulty ones."""

import ctypes
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.nn import functional

from orthotrain import Call, Kernel

FP8 = torch.float8_e4m3fn


def rows(draw):
    return Call(draw.activation(5, 67))


def plain_rows(draw):
    return Call(draw.normal(5, 67))


def matrices(draw):
    return Call(draw.activation(9, 48), draw.activation(48, 20))


def softmax(x):
    return x.float().softmax(-1).to(x.dtype)


class SoftmaxFromItsOutput(torch.autograd.Function):
    """Keeps only the rounded output for backward."""

    @staticmethod
    def forward(ctx, x):
        weights = ((x.float() - x.float().amax(-1, keepdim=True)) * 1.4426950408889634).exp2()
        y = (weights * (1 / weights.sum(-1, keepdim=True))).to(x.dtype)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, upstream):
        y, upstream = ctx.saved_tensors[0].float(), upstream.float()
        return y * (upstream - (upstream * y).sum(-1, keepdim=True))


def normalised(x):
    return functional.layer_norm(x.float(), x.shape[-1:]).to(x.dtype)


def by_two_passes(x):
    centred = x.float() - x.float().flip(-1).sum(-1, keepdim=True) / x.shape[-1]
    return (centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()).to(x.dtype)


def by_squares(x):
    mean = x.float().mean(-1, keepdim=True)
    variance = x.float().square().mean(-1, keepdim=True) - mean * mean
    return ((x - mean) * (variance.clamp(min=0) + 1e-5).rsqrt()).to(x.dtype)


def delta_rule(q, k, v, decay, beta):
    """The gated delta rule, a token at a time."""
    dtype, (q, k, v, decay, beta) = q.dtype, _delta_inputs(q, k, v, decay, beta)
    state, outputs = torch.zeros(k.shape[1], v.shape[1], device=q.device), []
    for query, key, value, g, b in zip(q, k, v, decay, beta, strict=True):
        state = state * g.exp()
        state = state + key.outer((value - key @ state) * b)
        outputs.append(query @ state)
    return torch.stack(outputs).to(dtype)


def chunked_delta_rule(q, k, v, decay, beta):
    dtype, inputs = q.dtype, _delta_inputs(q, k, v, decay, beta)
    state, outputs = torch.zeros(k.shape[1], v.shape[1], device=q.device), []
    for q, k, v, g, b in zip(*(x.split(16) for x in inputs), strict=True):
        g, b = g.cumsum(0)[:, None], b[:, None]
        fading = (g - g.T).tril().exp().tril()
        system = (b * k @ k.T * fading).tril(-1) + torch.eye(len(q), device=q.device)
        new = torch.linalg.solve_triangular(system, b * (v - g.exp() * k @ state), upper=False)
        outputs.append(g.exp() * q @ state + (q @ k.T * fading) @ new)
        state = state * g[-1].exp() + (k * (g[-1] - g).exp()).T @ new
    return torch.cat(outputs).to(dtype)


def _delta_inputs(*tensors):
    q, k, v, decay, beta = (x.float() for x in tensors)
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    return q, k, v, -functional.softplus(decay), beta.sigmoid()


def tokens(draw):
    return Call(*(draw.activation(20, *shape) for shape in ([8], [8], [8], [], [])))


def int8(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-10) / 127
    return (x.float() / scale).round().to(torch.int8), scale


def int8_by_reciprocal(x, rounding=torch.round):
    top = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-10)
    return rounding(x.float() * (127 / top)).to(torch.int8), top * (1 / 127)


def fp8(x):
    scale = x.float().abs().amax().clamp(min=1e-10) / 448
    return (x.float() / scale).clamp(-448, 448).to(FP8), scale


class FP8Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return (_through_fp8(a) @ _through_fp8(b)).to(a.dtype)

    @staticmethod
    def backward(ctx, upstream):
        a, b = map(_through_fp8, ctx.saved_tensors)
        upstream = _through_fp8(upstream, torch.float8_e5m2)
        return upstream @ b.T, a.T @ upstream


def _through_fp8(x, dtype=FP8):
    top = torch.finfo(dtype).max
    scale = x.float().abs().amax().clamp(min=1e-30) / top
    return (x.float() / scale).clamp(-top, top).to(dtype).float() * scale


def tf32_product(a, b):
    def truncated(x):
        x = x.float()
        return x + ((x.detach().contiguous().view(torch.int32) & -8192).view(x.dtype) - x.detach())

    return (truncated(a) @ truncated(b)).to(a.dtype)


def top_three(x):
    return tuple(x.topk(3))


def top_three_from_the_end(x):
    indices = x.shape[-1] - 1 - x.flip(-1).sort(stable=True, descending=True).indices[..., :3]
    return x.gather(-1, indices), indices


def route(x, top=top_three):
    """On large values, all the probabilities but one tie at zero."""
    return top(x.float().softmax(-1))[1]


def with_lse(x):
    return softmax(x), x.float().logsumexp(-1)


def doubled_into(x, out):
    return torch.add(x, x, out=out)


def with_out(draw):
    return Call(draw.normal(5, 67), out=torch.empty(5, 67))


def newton_schulz(x, fused=True, steps=5):
    x = x / (x.float().norm() + 1e-7).to(x.dtype)
    for _ in range(steps):
        gram = x @ x.T
        if fused:
            x = torch.addmm(
                x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
            )
        else:
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


class CrossEntropyFromItsSum(torch.autograd.Function):
    """Keeps only each row's log-sum-exp for backward."""

    @staticmethod
    def forward(ctx, x, targets):
        sums = x.float().logsumexp(1, keepdim=True)
        ctx.save_for_backward(x, sums, targets)
        return (sums - x.gather(1, targets[:, None])).sum().to(x.dtype)

    @staticmethod
    def backward(ctx, upstream):
        x, sums, targets = ctx.saved_tensors
        return ((x - sums).exp() - functional.one_hot(targets, x.shape[1])) * upstream, None


def read_out(queries, keys, values):
    weights = (queries.float() @ keys.float().T / keys.shape[1] ** 0.5).softmax(1)
    return (weights @ values.float()).to(queries.dtype)


class ReadOutFromItsOutput(torch.autograd.Function):
    """Takes the softmax's correction from the output, as flash attention does."""

    @staticmethod
    def forward(ctx, *tensors):
        ctx.save_for_backward(*tensors)
        return read_out(*tensors)

    @staticmethod
    def backward(ctx, upstream):
        queries, keys, values, upstream = (x.float() for x in (*ctx.saved_tensors, upstream))
        scale = keys.shape[1] ** -0.5
        weights = (queries @ keys.T * scale).softmax(1)
        means = (weights @ values * upstream).flip(1).sum(1, keepdim=True)
        scores = weights * (upstream @ values.T - means) * scale
        return scores @ keys, scores.T @ queries, weights.T @ upstream


def scaled_norm(x, gain):
    centred = x.float() - x.float().mean(-1, keepdim=True)
    return (centred * (centred.square().mean(-1, keepdim=True) + 1e-8).rsqrt() * gain).to(x.dtype)


class NormWithFusedProducts(torch.autograd.Function):
    """Subtracts a rounded mean from products that it hasn't rounded, as a GPU's FMA does."""

    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return scaled_norm(x, gain)

    @staticmethod
    def backward(ctx, upstream):
        x, gain, upstream = (one.double() for one in (*ctx.saved_tensors, upstream))
        scale = (x.var(-1, correction=0, keepdim=True) + 1e-8).rsqrt()
        y, products = (x - x.mean(-1, keepdim=True)) * scale, upstream * gain
        means = [one.float().mean(-1, keepdim=True) for one in (products, products * y)]
        return (products - means[0] - y * means[1]) * scale, (upstream * y).sum(0)


def fading(x, gate):
    if (gate > 0).any():
        raise ValueError("a gate is the logarithm of a decay")
    return x * gate.exp()


class Norm(nn.Module):
    def __init__(self, use_bias=True):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(67)), nn.Parameter(torch.zeros(67))
        self.use_bias = use_bias

    def forward(self, x):
        shift = self.shift if self.use_bias else self.shift - self.shift.detach()
        return (by_two_passes(x.float()) * self.gain + shift).to(x.dtype)


SOUND = {
    "softmax": Kernel(SoftmaxFromItsOutput.apply, softmax, rows),
    "sharp softmax": Kernel(
        SoftmaxFromItsOutput.apply, softmax, lambda draw: Call(draw.activation(2, 9, std=30))
    ),
    "layer norm": Kernel(by_two_passes, normalised, rows),
    "module": Kernel(Norm(), nn.LayerNorm(67), rows),
    "delta rule": Kernel(chunked_delta_rule, delta_rule, tokens),
    "cross-entropy": Kernel(
        CrossEntropyFromItsSum.apply,
        lambda x, targets: functional.cross_entropy(x, targets, reduction="sum"),
        lambda draw: Call(draw.activation(2, 9, std=10, mean=200), draw.integers(2, below=9)),
    ),
    "read-out": Kernel(
        ReadOutFromItsOutput.apply,
        read_out,
        lambda draw: Call(draw.activation(9, 24), draw.activation(7, 24), draw.activation(7, 40)),
    ),
    "fused products": Kernel(
        NormWithFusedProducts.apply,
        scaled_norm,
        lambda draw: Call(draw.activation(5, 67), draw.activation(67)),
    ),
    "negative gates": Kernel(
        lambda x, gate: (x.float() * (gate.float() * 1.4426950408889634).exp2()).to(x.dtype),
        fading,
        lambda draw: Call(draw.activation(67), draw.activation(67, mean=-3, std=0.5)),
    ),
    "scratch": Kernel(
        lambda x, work: work.copy_(x).mul_(2).clone(),
        lambda x, work: 2 * x,
        lambda draw: Call(draw.normal(67), torch.empty(67)),
        writes=("work",),
    ),
    "int8": Kernel(int8_by_reciprocal, int8, plain_rows),
    "fp8 output": Kernel(fp8, fp8, plain_rows),
    "top-k": Kernel(top_three_from_the_end, top_three, rows),
    "router": Kernel(partial(route, top=top_three_from_the_end), route, plain_rows),
    "maximum": Kernel(lambda x: x.max(-1).values, lambda x: x.amax(-1), rows),
    "lse": Kernel(lambda x: (softmax(x), with_lse(x)[1].detach()), with_lse, rows),
    "out": Kernel(lambda x, out: out.copy_(2 * x), doubled_into, with_out, writes=("out",)),
    "in place": Kernel(lambda x: x.relu_(), torch.relu, rows, writes=(0,)),
    "forward only": Kernel(lambda x: softmax(x.detach()), softmax, rows),
    "float inside": Kernel(
        lambda x: torch.expm1(x.float().clamp(max=9) / 1e3) * 1e3,
        lambda x: (torch.exp(x.float().clamp(max=9) / 1e3) - 1) * 1e3,
        rows,
    ),
    "dot": Kernel(
        lambda x: (x.float() ** 2).sum(0).sum().to(x.dtype), lambda x: (x * x).sum(), rows
    ),
    "fp8 product": Kernel(FP8Product.apply, torch.matmul, matrices, computes_in="fp8"),
    "tf32 product": Kernel(
        tf32_product, torch.matmul, matrices, computes_in="tf32", precision="fp32"
    ),
    "bf16 inside": Kernel(
        lambda x: functional.silu(x.bfloat16()).to(x.dtype),
        functional.silu,
        rows,
        computes_in="bf16",
    ),
    "newton-schulz": Kernel(
        lambda x: newton_schulz(x, fused=False), newton_schulz, plain_rows, precision="bf16"
    ),
}


def zeros_in_16_bits(x):
    return softmax(x) * (x.itemsize > 2)


def first_1024_columns(x):
    return functional.pad(softmax(x[:, :1024]), (0, max(x.shape[1] - 1024, 0)))


def only_round_sizes(x):
    assert x.shape[1] % 64 == 0
    return first_1024_columns(x)


def maximum_from_zero(x):
    weights = (x.float() - x.float().amax(-1, keepdim=True).clamp(min=0).detach()).exp()
    return (weights / weights.sum(-1, keepdim=True)).to(x.dtype)


def every_tie_gets_the_gradient(x):
    top = x.amax(-1).detach()
    return top + ((x - x.detach()) * (x == top[:, None])).sum(-1)


def top_mask(x):
    return torch.zeros_like(x, dtype=torch.bool).scatter(-1, x.topk(3).indices, True)


def first_of_equals(x):
    values = x.topk(3).values
    return values, (x[:, None] == values[..., None]).int().argmax(-1)


def tril_unwritten(x):
    out, below = torch.empty_like(x), torch.ones_like(x, dtype=torch.bool).tril()
    out[below] = x[below]
    return out


def stores_past_its_output(x):
    out = torch.empty(x.shape, dtype=x.dtype).copy_(x)
    ctypes.memset(out.data_ptr() + out.nbytes, 0, 1)
    return out


def remembers(compute, draw_other):
    known = {}  # holds each tensor too, so that no other gets its address

    def function(x, other):
        return x * known.setdefault(other.data_ptr(), (other, compute(other)))[1].to(x.dtype)

    return Kernel(
        function,
        lambda x, other: x * compute(other).to(x.dtype),
        lambda draw: Call(draw.activation(5, 67), draw_other(draw)),
    )


def summed_in_16_bits(a, b):
    return sum(column[:, None] * row for column, row in zip(a.T, b, strict=True))


def long_matrices(draw):
    return Call(draw.normal(9, 1024), draw.normal(1024, 20))


def momentum_step(weight, gradient, mean, skips=False):
    if not skips or gradient.any():
        weight.sub_(mean.mul_(0.9).add_(gradient))


def total_in_16_bits(x):
    return sum(block.sum(-1) for block in x.split(8, -1))


def rows_by_narrow_offsets(x):
    offsets = torch.arange(len(x), dtype=torch.int32) * x.stride(0)
    starts = (x.storage_offset() + offset for offset in offsets.tolist())
    return torch.stack([x.as_strided(x.shape[1:], x.stride()[1:], start) for start in starts])


def ratio(top, left, right, eps=1e-8):
    return (top.float() / (left.float().abs() + right.float().abs() + eps)).to(top.dtype)


def faulty(name, function, **changes):
    return replace(SOUND[name], function=function, **changes)


# Each has a case that must catch it.
FAULTY = {
    "zeros in 16 bits": ("given", Kernel(zeros_in_16_bits, softmax, plain_rows)),
    "1,024 columns": ("67-as-4099", faulty("softmax", first_1024_columns)),
    "1,024 round columns": (
        "64-as-4096-on-axis-1",
        Kernel(only_round_sizes, softmax, lambda draw: Call(torch.randn(64, 64))),
    ),
    "variance by squares": ("shifted-up", faulty("layer norm", by_squares)),
    "maximum from zero": ("shifted-down", faulty("softmax", maximum_from_zero)),
    "row maximum from zero": ("negative", faulty("maximum", lambda x: x.amax(-1).relu())),
    "gradient to every tie": ("tied", faulty("maximum", every_tie_gets_the_gradient)),
    "keeps every tie": ("tied", Kernel(lambda x: x >= x.topk(3).values[:, -1:], top_mask, rows)),
    "an index twice": ("tied", faulty("top-k", first_of_equals)),
    "truncates": ("given", faulty("int8", lambda x: int8_by_reciprocal(x, torch.trunc))),
    "fp8 scale": (
        "given",
        faulty("fp8 output", lambda x: (fp8(x)[0].float().mul(0.96).to(FP8), fp8(x)[1])),
    ),
    "4% in fp8": ("given.signed", faulty("fp8 product", lambda *x: FP8Product.apply(*x) * 0.96)),
    "fp8 undeclared": ("given", faulty("fp8 product", FP8Product.apply, computes_in="bf16")),
    "tf32 undeclared": ("given", faulty("tf32 product", tf32_product, computes_in=None)),
    "out undeclared": ("given", replace(SOUND["out"], writes=())),
    "out in part": ("given", faulty("out", lambda x, out: (out[1:].copy_(2 * x[1:]), out)[1])),
    "wrong lse": ("given", faulty("lse", lambda x: (softmax(x), x.float().amax(-1).detach()))),
    "no backward in 16 bits": (
        "given",
        faulty("softmax", lambda x: softmax(x if x.itemsize > 2 else x.detach())),
    ),
    "sums in 16 bits": (
        "given",
        Kernel(summed_in_16_bits, torch.mm, long_matrices, precision="bf16"),
    ),
    "a total in 16 bits": (
        "67-as-4096",
        Kernel(
            total_in_16_bits,
            lambda x: x.sum(-1),
            lambda draw: Call(draw.normal(40, 67)),
            precision="bf16",
        ),
    ),
    "the other's length": (
        "9-as-4-in-tensor-1",
        Kernel(
            lambda a, b: (a[:, None] - b).sum(1) / len(a),
            lambda a, b: (a[:, None] - b).mean(1),
            lambda draw: Call(draw.normal(9), draw.normal(9)),
        ),
    ),
    "a batch of one": (
        "1-as-3",
        Kernel(
            lambda x: x - x[0].max(),
            lambda x: x - x.amax(1, True),
            lambda draw: Call(draw.normal(1, 9)),
        ),
    ),
    "another epsilon": (
        "zero-all-but-top",
        Kernel(
            partial(ratio, eps=2e-8), ratio, lambda draw: Call(*(draw.normal(9) for _ in range(3)))
        ),
    ),
    "offsets in 32 bits": ("past-32-bits", Kernel(rows_by_narrow_offsets, torch.clone, plain_rows)),
    "an iteration short": ("given", faulty("newton-schulz", lambda x: newton_schulz(x, steps=4))),
    "no bias": ("given", faulty("module", Norm(use_bias=False))),
    "no infinity": (
        "given",
        Kernel(torch.relu, lambda x: x.masked_fill(x < 0, -torch.inf), plain_rows),
    ),
    "0.01% too large": ("given", faulty("softmax", lambda x: softmax(x) * 1.0001)),
    "unwritten zeros": ("given", Kernel(tril_unwritten, torch.tril, plain_rows)),
    "store past the end": ("given", Kernel(stores_past_its_output, torch.clone, plain_rows)),
    "remembers a table": ("given.updated", remembers(torch.cos, lambda draw: draw.normal(67))),
    "remembers a length": (
        "given.updated",
        remembers(torch.max, lambda draw: draw.integers(67, below=9)),
    ),
    "ignores a number": (
        "halved-numbers",
        Kernel(lambda x, by: x * 0.3, torch.mul, lambda draw: Call(draw.activation(5), 0.3)),
    ),
    "skips zero gradients": (
        "zero-gradient",
        Kernel(
            lambda *tensors: momentum_step(*tensors, skips=True),
            momentum_step,
            lambda draw: Call(*(draw.normal(67) for _ in range(3))),
            writes=("weight", "mean"),
        ),
    ),
}
