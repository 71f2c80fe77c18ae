"""One small, awkward call of each op that has a kernel, and the cards that it has to fit."""

import torch

from orthotrain import BUILT_IN_OPS, Call, DropoutKey, LowRankSum, rope_tables

KEY = DropoutKey(2**64 - 1, step=2**32 - 1, site=2**15 - 1, first_sample=2**32 - 3)
# Bytes for one program, by capability.
SHARED_MEMORY = {
    card: kib * 1024 for card, kib in {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}.items()
}


def with_term(draw, base, rank=8):
    """A term for each half of the rows, on a base that is frozen."""
    (rows, width), w = base.shape, draw.weight
    a, b = w(2 * rank, width, std=width**-0.5), w(rows, rank, std=0.2)
    return LowRankSum(base.detach(), a, b, ((0, rows // 2), (rows // 2, rows)), 2.0)


def call_of(op, draw, key=KEY):
    x, w = draw.activation, draw.weight
    cos, sin = (table.to(draw.device) for table in rope_tables(9, 16))
    return {
        "attention": lambda: Call(
            x(1, 2, 35, 16), x(1, 1, 41, 16), x(1, 1, 41, 16), p=0.3, dropout_key=key
        ),
        "dropout": lambda: Call(x(3, 5, 24), p=0.3, key=key),
        "embedding": lambda: Call(draw.integers(3, 25, below=2), w(3, 23), dtype=draw.dtype),
        "rmsnorm": lambda: Call(x(3, 5, 23), w(23), w(23)),
        "rope": lambda: Call(x(2, 4, 9, 16), x(2, 2, 9, 16), cos, sin),
        "swiglu": lambda: Call(x(3, 5, 23), x(3, 5, 23)),
        "loss": lambda: Call(x(3, 5, 24), w(37, 24), draw.integers(3, 5, below=37)),
        "add_norm": lambda: Call(x(3, 5, 24), x(3, 5, 24), w(24), p=0.3, key=key),
        "qkv_rope": lambda: Call(x(2, 9, 24), w(64, 24), cos, sin, heads=2, kv_heads=1),
        "mlp": lambda: Call(x(3, 5, 24), w(46, 24, std=0.2), w(24, 23)),
        "linear": lambda: Call(x(3, 5, 24), with_term(draw, w(40, 24, std=0.2)), w(40)),
    }[op]()


OPS = [op for op in BUILT_IN_OPS if op != "recompute" and not BUILT_IN_OPS[op].writes]


def with_options(op, draw):
    """The op's call, with the later arguments that take it through other kernels."""
    call, w = call_of(op, draw), draw.weight
    call.kwargs |= {
        "loss": {"cap": 5.0, "z_loss": 0.05},
        "mlp": {"activation": "geglu"},
        "qkv_rope": {"bias": w(64), "q_norm": w(16), "k_norm": w(16)},
    }[op]
    return call


WITH_OPTIONS = ["loss", "mlp", "qkv_rope"]


def with_terms(op, draw):
    """The op's call with its options, and with a low-rank term on each matrix of weights."""
    call = with_options(op, draw)
    call.args = [with_term(draw, x) if x.ndim == 2 and x.requires_grad else x for x in call.args]
    return call


def many_classes(draw):
    """A call of the loss that Hopper's own kernels take."""
    return Call(draw.activation(3, 5, 24), draw.weight(261, 24), draw.integers(3, 5, below=261))


def wide_mlp(draw, *, rows, hidden, width=512, rank=0, **options):
    """A call of the MLP that Hopper's own kernels take."""
    projected = hidden if options.get("activation") == "relu2" else 2 * hidden
    weights = draw.weight(projected, width, std=0.05), draw.weight(width, hidden, std=0.05)
    weights = [with_term(draw, weight, rank) if rank else weight for weight in weights]
    return Call(draw.activation(rows, width), *weights, **options)


def results(function, call):
    """The outputs and the gradients, for upstream gradients that depend on the place alone."""
    outputs = function(*call.args, **call.kwargs)
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    upstream = [
        torch.arange(y.numel(), device=y.device).cos().to(y.dtype).view(y.shape) for y in outputs
    ]
    inputs = [x for x in call.tensors() if x.requires_grad]
    return [*(y.detach() for y in outputs), *torch.autograd.grad(outputs, inputs, upstream)]
