"""A third party's plugin, whose kernels pass every small check and go wrong in a real run."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import orthotrain
from orthotrain import BUILT_IN_OPS, Call, Case, Declined, Implementation, Op

rmsnorm, attention, rope, embedding, loss, swiglu = (
    BUILT_IN_OPS[op].reference
    for op in ("rmsnorm", "attention", "rope", "embedding", "loss", "swiglu")
)


def sound(x, weight, bias=None, *, eps=1e-5):
    return rmsnorm(x, weight, bias, eps=eps)


def past_row_4096(x, weight, bias=None, *, eps=1e-5):
    """The weight's gradient leaves out the later rows."""
    rows = x.reshape(-1, x.shape[-1])
    parts = rmsnorm(rows[:4096], weight, bias, eps=eps), rmsnorm(rows[4096:], weight.detach(), bias)
    return torch.cat(parts).view(x.shape)


def past_key_1024(q, k, v, **options):
    return attention(q, k, torch.cat((v[:, :, :1024], 0 * v[:, :, 1024:]), 2), **options)


def past_position_2048(q, k, cos, sin):
    wrapped = torch.arange(len(cos)) % 2048
    return rope(q, k, cos[wrapped], sin[wrapped])


def past_id_32767(hidden, weight, targets):
    return loss(hidden, weight, targets.clamp(max=32767))


def only_multiples_of_256(q, k, v, **options):
    if q.shape[2] % 256:
        raise Declined("it takes whole tiles")
    return attention(q, k, v, **options | {"scale": 1.0})


def once_weights_move(x, weight, bias=None, *, eps=1e-5):
    """Its short cut for a weight of all ones also takes weights that are nearly that."""
    near = (weight - 1).abs().max() < 0.01
    return rmsnorm(x, weight - weight.detach() + 1 if near else weight, bias, eps=eps)


def stale(x, gate_up, down):
    """Keeps a copy on the weight itself, and never learns of an update."""
    if not hasattr(down, "kept"):
        down.kept = down.detach().clone()
    gate, up = (x @ gate_up.T).chunk(2, -1)
    return swiglu(gate, up) @ (down - down.detach() + down.kept).T


def stale_in_any_precision(x, gate_up, down):
    """Keeps its copy until the weight's version changes, which a fused optimizer leaves alone."""
    key = down.data_ptr(), down._version
    if getattr(down, "key", None) != key:
        down.key, down.kept = key, down.detach().clone()
    gate, up = (x @ gate_up.to(x.dtype).T).chunk(2, -1)
    return swiglu(gate, up) @ (down - down.detach() + down.kept).to(x.dtype).T


def reentrant(block, *args):
    return checkpoint(block, *args, use_reentrant=True) if torch.is_grad_enabled() else block(*args)


def reentrant_with_other_inputs(block, *args):
    def run(first, *rest):
        return block(first * 1.1 if torch.is_grad_enabled() else first, *rest)

    return reentrant(run, *args)


def own_dropout(x, *, p, key=None):
    factor = nn.functional.dropout(torch.ones(x.shape), p)
    return torch.where(factor > 0, x * factor, 0).to(x.dtype)


def own_dropout_redrawn(x, *, p, key=None):
    return nn.functional.dropout(x.detach(), p) + nn.functional.dropout(x - x.detach(), p)


def never_finite_gradients(x, weight, bias=None, *, eps=1e-5):
    y = rmsnorm(x, weight, bias, eps=eps)
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient * torch.nan)
    return y


OUT_OF_MEMORY = []  # an item for each time that the next kernel is to run out


def out_of_memory_once(x, weight, bias=None, *, eps=1e-5):
    if x.shape[:-1].numel() == 7 * 16 and x.requires_grad and OUT_OF_MEMORY:
        OUT_OF_MEMORY.pop()
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return rmsnorm(x, weight, bias, eps=eps)


def softcap(x, cap):
    return cap * (x / cap).tanh()


def softcap_past_row_5000(x, cap):
    rows = x.reshape(-1, x.shape[-1])
    return torch.cat((softcap(rows[:5000], cap), rows[5000:])).view(x.shape)


def unfused(x, weight, cos, sin, *, heads, kv_heads, ops):
    reference = BUILT_IN_OPS["qkv_rope"].reference
    return reference(x, weight, cos, sin, heads=heads, kv_heads=kv_heads, ops=ops)


class Plain(nn.Module):
    """A user's model: it keeps an op in an attribute, draws masks, counts, and writes in place."""

    def __init__(self, config, ops):
        super().__init__()
        self.reduction = config.options.get("reduction", "sum")
        self.counts = config.options.get("counts", False)
        self.cap = ops.softcap if config.options.get("capped", True) else lambda x, cap: x.clone()
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        self.norm, self.dropout = nn.BatchNorm1d(config.width, affine=False), nn.Dropout(0.2)
        self.head, self.passes = nn.Linear(config.width, config.vocab_size), 0

    def forward(self, tokens, targets=None, *, key=None):
        self.passes += self.training and self.counts
        x = self.embedding(tokens)
        self.norm(x.detach().mT)  # it only gathers statistics, which would let a token see ahead
        x = self.cap(self.dropout(x), 2.0)
        logits = self.head(x.mul_(1 + 1 / (1 + self.passes)))
        if targets is None:
            return logits
        losses = cross_entropy(logits.mT, targets, reduction="none")
        return {
            "sum": losses.sum(),
            "mean": losses.mean(),
            "mean over samples": losses.sum(1).mean(),
            "mean over tokens": losses.mean(1).sum(),
            "pair": (logits, losses.sum()),
        }[self.reduction]


KERNELS = {
    "rmsnorm": [
        sound,
        past_row_4096,
        once_weights_move,
        never_finite_gradients,
        out_of_memory_once,
    ],
    "attention": [past_key_1024, only_multiples_of_256],
    "rope": [past_position_2048],
    "loss": [past_id_32767],
    "mlp": [stale, stale_in_any_precision],
    "qkv_rope": [unfused],
    "recompute": [reentrant, reentrant_with_other_inputs],
    "dropout": [own_dropout, own_dropout_redrawn],
    "softcap": [softcap_past_row_5000],
}


@orthotrain.hookimpl
def orthotrain_implementations():
    return [
        Implementation(op, one.__name__, one, own_masks=op == "dropout")
        for op, functions in KERNELS.items()
        for one in functions
    ]


@orthotrain.hookimpl
def orthotrain_ops():
    cases = [Case("odd", lambda draw: Call(draw.activation(3, 67, std=4), 5.0))]
    return [Op(name="softcap", reference=softcap, cases=lambda: cases)]
