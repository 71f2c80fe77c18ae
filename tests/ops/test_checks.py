"""Bad arguments get one clear error, whichever implementation was asked."""

import math

import pytest
import torch
from torch import ones

import orthotrain
from orthotrain import BUILT_IN_OPS, Call, DropoutKey, UsageError
from orthotrain.gates import default_registry

KEY = DropoutKey(0)
X, HEADS, TABLE = ones(2, 8), ones(1, 2, 3, 8), ones(3, 4)
PROJECTION = ones(1, 3, 8), ones(24, 8), TABLE, TABLE
FP8 = X.to(torch.float8_e4m3fn)

BAD_CALLS = [
    ("dropout", Call(X, p=-0.1, key=KEY), "between 0 and 1"),
    ("dropout", Call(X, p=1.1, key=KEY), "between 0 and 1"),
    ("dropout", Call(X, p=math.nan, key=KEY), "not nan"),
    ("dropout", Call(X.long(), p=0.1, key=KEY), "int64"),
    ("dropout", Call(X, p=0.1), "needs key="),
    ("dropout", Call(X, p=0.1, key=DropoutKey(0, first_sample=2**32 - 1)), "pass the limit"),
    ("dropout", Call(X, p=0.1, mask=ones(8, 2).bool()), "x's shape"),
    ("dropout", Call(X, p=0.1, mask=X), "dtype bool"),
    ("dropout", Call(X, p=0.1, mask=X.bool().to("meta")), "x's device"),
    ("dropout", Call(X, p=0.1, mask=ones(1).byte()), "too short"),
    ("dropout", Call(FP8, p=0.1, key=KEY, out_dtype=torch.half), "needs inverse_scale"),
    (
        "dropout",
        Call(FP8, p=0.1, key=KEY, inverse_scale=ones(1), out_dtype=torch.float),
        "fp16 or bf16",
    ),
    ("dropout", Call(X, p=0.1, key=KEY, inverse_scale=ones(1)), "FP8 input"),
    ("attention", Call(X, X, X), "batch, heads, queries, dim"),
    ("attention", Call(HEADS, HEADS.half(), HEADS), "one dtype"),
    ("attention", Call(ones(1, 3, 3, 8), HEADS, HEADS), "multiple of kv_heads"),
    ("attention", Call(HEADS, HEADS, HEADS, p=0.1), "needs dropout_key="),
    ("attention", Call(ones(1, 514, 3, 8), HEADS, HEADS, p=0.1, dropout_key=KEY), "512 heads"),
    ("attention", Call(HEADS, HEADS, HEADS, window=0), "at least 1, not 0"),
    ("attention", Call(HEADS, HEADS, HEADS, window=2.0), "an int of at least 1, not 2.0"),
    ("attention", Call(HEADS, HEADS, HEADS, window=True), "not True"),
    ("attention", Call(HEADS, HEADS, HEADS, window=2, causal=False), "needs causal=True"),
    ("attention", Call(HEADS, HEADS, HEADS, documents=[[0, 0, 1]]), "a tensor, not a list"),
    ("attention", Call(HEADS, HEADS, HEADS, documents=ones(1, 3)), "int64 or int32 documents"),
    ("attention", Call(HEADS, HEADS, HEADS, documents=ones(3).long()), "batch, keys"),
    ("attention", Call(HEADS, HEADS, HEADS, documents=ones(1, 3).long().to("meta")), "k's device"),
    (
        "attention",
        Call(HEADS, HEADS, HEADS, documents=torch.tensor([[0, 7, 4]])),
        r"never decrease along a row, but documents\[0, 2\] is 4, after 7",
    ),
    ("embedding", Call(X, X, dtype=torch.float32), "int64 or int32 tokens"),
    ("embedding", Call(X.long(), ones(8), dtype=torch.float32), "vocabulary, width"),
    ("embedding", Call(X.long(), X, dtype=torch.int8), "a float dtype, here torch.int8"),
    ("rmsnorm", Call(X, ones(7)), "for each channel"),
    ("rmsnorm", Call(X, ones(8), ones(1)), "for each channel"),
    ("rmsnorm", Call(X, ones(8).half()), "in their dtype or fp32"),
    ("rope", Call(HEADS[..., :7], HEADS[..., :7], TABLE, TABLE), "even dim"),
    ("rope", Call(HEADS, HEADS, ones(3, 8), ones(3, 8)), "tokens, dim / 2"),
    ("rope", Call(HEADS, HEADS, ones(3, 4, requires_grad=True), TABLE), "no gradient"),
    ("swiglu", Call(X, X.T), "one shape"),
    ("loss", Call(X, ones(5, 7), ones(2).long()), "vocabulary, width"),
    ("loss", Call(X, ones(5, 8), ones(2).int()), "int64 target"),
    ("add_norm", Call(X, X[:1], ones(8)), "branch and residual"),
    ("add_norm", Call(X, X, ones(8), p=0.1), "needs key="),
    ("qkv_rope", Call(ones(1, 3, 8), ones(25, 8), TABLE, TABLE, heads=1, kv_heads=1), "even dim"),
    ("qkv_rope", Call(*PROJECTION, heads=1, kv_heads=1, bias=ones(8)), "a bias for each row"),
    ("qkv_rope", Call(*PROJECTION, heads=1, kv_heads=1, q_norm=ones(8)), "both q_norm and k_norm"),
    ("qkv_rope", Call(*PROJECTION, heads=1, kv_heads=1, q_norm=X, k_norm=X), r"as \(dim,\)"),
    ("mlp", Call(X, ones(5, 8), ones(8, 3)), "gate_up as"),
    ("mlp", Call(X, ones(6, 8), ones(8, 3), activation="relu2"), r"gate_up as \(hidden, width"),
    ("mlp", Call(X, ones(6, 8), ones(8, 3), activation="gelu"), "swiglu, geglu, relu2"),
    *(("loss", Call(X, X, ones(2).long(), cap=x), "cap above 0") for x in (0, math.inf, math.nan)),
    *(("loss", Call(X, X, ones(2).long(), z_loss=x), "at least 0") for x in (-1, math.nan)),
]


@pytest.mark.parametrize(("op", "call", "message"), BAD_CALLS)
def test_each_implementation_gives_the_same_error(op, call, message):
    messages = set()
    for name in default_registry().names(op):
        with pytest.raises(UsageError, match=message) as refusal:
            orthotrain.implementation(op, name)(*call.args, **call.kwargs)
        messages.add(str(refusal.value))
    assert len(messages) == 1


@pytest.mark.parametrize("op", BUILT_IN_OPS.values(), ids=BUILT_IN_OPS)
def test_cases_have_distinct_names(op):
    names = [case.name for case in (*op.cases(), *op.properties())]
    assert len(set(names)) == len(names)
