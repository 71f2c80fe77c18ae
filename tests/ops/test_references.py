"""The references, against PyTorch's own functions in float64."""

import pytest
import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close

import orthotrain
from orthotrain import BUILT_IN_OPS, Call, DropoutKey, Inputs

KEY = DropoutKey(7, 2, 1)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_same(op, built_in, *args, **kwargs):
    leaves = [x for x in Call(*args, **kwargs).tensors() if x.requires_grad]
    results = []
    for y in orthotrain.implementation(op, "composed")(*args, **kwargs), built_in(*args):
        flat = torch.cat([part.flatten() for part in (y if isinstance(y, tuple) else [y])])
        results.append((y, torch.autograd.grad(flat.sin().sum(), leaves)))
    assert_close(*results)


@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (4, 9), (1, 1)])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("scale", [None, 0.7])
def test_attention(queries, keys, causal, scale):
    def built_in(q, k, v):
        mask = causal_lower_right(queries, keys) if causal else None
        return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)

    q, k, v = normal(2, 6, queries, 8), normal(2, 2, keys, 8), normal(2, 2, keys, 8)
    assert_same("attention", built_in, q, k, v, causal=causal, scale=scale)


def test_attention_drops_probabilities_and_gives_blind_queries_zeros():
    attend, eye = BUILT_IN_OPS["attention"].reference, torch.eye(5).expand(2, 3, 5, 5)
    zeros = torch.zeros(2, 3, 7, 5)
    keep = orthotrain.attention_keep_mask(zeros.shape, p=0.5, key=KEY)
    assert_close(attend(zeros, eye, eye, causal=False, p=0.5, dropout_key=KEY), keep * 0.4)
    assert attend(zeros, eye, eye).sum(-1)[0, 0].tolist() == pytest.approx([0, 0, 1, 1, 1, 1, 1])


def test_the_attention_yardstick_is_the_reference_but_for_rounding():
    op = BUILT_IN_OPS["attention"]
    for case in op.cases():
        if case.size == "small":
            call = case.make(Inputs(torch.device("cpu"), torch.float32))
            ours, reference = (f(*call.args, **call.kwargs) for f in (op.yardstick, op.reference))
            assert torch.equal(ours, reference)


def test_dropout():
    x, keep = normal(3, 40), orthotrain.keep_mask((3, 40), p=0.25, key=KEY)
    built_in = torch.ops.aten.native_dropout_backward(x, keep, 1 / 0.75)
    assert_close(BUILT_IN_OPS["dropout"].reference(x, p=0.25, key=KEY), built_in)


def test_rmsnorm():
    def built_in(x, weight, bias):
        return functional.rms_norm(x, (7,), weight, eps=0.1) + bias

    assert_same("rmsnorm", built_in, normal(3, 7), normal(7), normal(7), eps=0.1)


def turned(x, cos, sin):
    z = torch.complex(*x.chunk(2, dim=-1)) * torch.complex(cos, sin)
    return torch.cat((z.real, z.imag), -1)


def tables():
    return [x.double() for x in orthotrain.rope_tables(5, 8)]


def test_rope_is_a_complex_product():
    def built_in(q, k, cos, sin):
        return turned(q, cos, sin), turned(k, cos, sin)

    assert_same("rope", built_in, normal(2, 4, 5, 8), normal(2, 2, 5, 8), *tables())


def test_embedding():
    def built_in(tokens, weight):
        return functional.one_hot(tokens, 5).double() @ weight

    tokens = torch.tensor([[0, 4, 4], [2, 4, 0]])
    assert_same("embedding", built_in, tokens, normal(5, 7), dtype=torch.float64)


def test_qkv_rope():
    def built_in(x, weight, cos, sin):
        q, k, v = ((x @ w.T).view(2, 5, -1, 8).transpose(1, 2) for w in weight.split([32, 16, 16]))
        return turned(q, cos, sin), turned(k, cos, sin), v

    assert_same(
        "qkv_rope", built_in, normal(2, 5, 6), normal(64, 6), *tables(), heads=4, kv_heads=2
    )


def test_qkv_rope_adds_its_bias_and_then_normalises_and_then_turns():
    options = {"bias": normal(32), "q_norm": normal(8), "k_norm": normal(8), "eps": 0.1}

    def built_in(x, weight, cos, sin):
        packed = (x @ weight.T + options["bias"]).view(2, 5, 4, 8).transpose(1, 2)
        q = functional.rms_norm(packed[:, :2], (8,), options["q_norm"], eps=0.1)
        k = functional.rms_norm(packed[:, 2:3], (8,), options["k_norm"], eps=0.1)
        return turned(q, cos, sin), turned(k, cos, sin), packed[:, 3:]

    arguments = normal(2, 5, 6), normal(32, 6), *(1.2 * table for table in tables())
    assert_same("qkv_rope", built_in, *arguments, heads=2, kv_heads=1, **options)


def gated(gate, up):
    return functional.glu(torch.cat((gate * up, gate), -1))


def test_swiglu_and_mlp():
    def built_in(x, gate_up, down):
        return gated(x @ gate_up[:4].T, x @ gate_up[4:].T) @ down.T

    assert_same("swiglu", gated, normal(3, 7), normal(3, 7))
    assert_same("mlp", built_in, normal(3, 7), normal(8, 7), normal(7, 4))


def test_the_other_activations():
    def geglu(x, gate_up, down):
        gate, up = x @ gate_up[:4].T, x @ gate_up[4:].T
        bent = torch.tanh((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3))
        return (gate * (1 + bent) / 2 * up) @ down.T

    def relu2(x, up, down):
        return (x @ up.T).clamp(min=0) ** 2 @ down.T

    assert_same("mlp", geglu, normal(3, 7), normal(8, 7), normal(7, 4), activation="geglu")
    assert_same("mlp", relu2, normal(3, 7), normal(4, 7), normal(7, 4), activation="relu2")


def test_add_norm():
    def built_in(branch, residual, weight):
        stream = residual + 2 * branch * orthotrain.keep_mask((3, 7), p=0.5, key=KEY)
        return stream, functional.rms_norm(stream, (7,), weight, eps=1e-5)

    assert_same("add_norm", built_in, normal(3, 7), normal(3, 7), normal(7), p=0.5, key=KEY)


def test_the_z_loss_is_of_the_capped_logits_of_the_targets_that_count():
    def built_in(hidden, weight, targets):
        logits = 2 * torch.tanh(hidden[[0, 2]] @ weight.T / 2)
        sums = logits.exp().sum(1).log()
        return (sums + 0.3 * sums**2).sum() - logits[0, 1] - logits[1, 4]

    targets = torch.tensor([1, -100, 4])
    assert_same("loss", built_in, normal(3, 7), normal(5, 7), targets, cap=2.0, z_loss=0.3)


def test_loss():
    def built_in(hidden, weight, targets):
        return functional.nll_loss((hidden @ weight.T).log_softmax(1), targets, reduction="sum")

    assert_same("loss", built_in, normal(4, 7), normal(5, 7), torch.tensor([0, -100, 4, 2]))
