"""Attention's windows and documents."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import orthotrain
from orthotrain import BUILT_IN_OPS, Call, DropoutKey, Inputs
from tests.gates.support import conformance
from tests.orthotrain_triton.calls import results

OP = BUILT_IN_OPS["attention"]
CPU = torch.device("cpu")


def sees(position, key, causal, window, ids):
    """The definition, for one pair."""
    if causal and key > position:
        return False
    if window is not None and key <= position - window:
        return False
    return ids is None or (
        position >= 0 and len({*ids[min(key, position) : max(key, position) + 1]}) == 1
    )


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.integers(0, 7),
    st.lists(st.integers(-1, 1), max_size=7),
    st.sampled_from([(False, None), (True, None), (True, 1), (True, 3), (True, 2**70)]),
    st.booleans(),
)
def test_the_reference_averages_the_keys_that_a_query_sees(queries, ids, mask, packed):
    """The ids may decrease here, as they may on a GPU, where no check reads them."""
    (causal, window), keys = mask, len(ids)
    documents = torch.tensor([ids], dtype=torch.int64) if packed else None
    q, v = torch.zeros(1, 1, queries, 8), torch.eye(keys, 8)[None, None]
    out = OP.reference(q, v, v, causal=causal, window=window, documents=documents)
    for query, row in enumerate(out[0, 0]):
        position = query + keys - queries
        seen = [sees(position, key, causal, window, ids if packed else None) for key in range(keys)]
        assert_close(row[:keys], torch.tensor(seen) / max(sum(seen), 1))


@pytest.mark.parametrize("name", ["flash", "native", "sdpa"])
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.tuples(st.integers(0, 2), st.integers(0, 300), st.integers(0, 300)),
    st.one_of(st.just((False, None)), st.tuples(st.just(True), st.none() | st.integers(1, 300))),
    st.sampled_from([None, 2, 40, 200]),
    st.sampled_from([0.0, 0.3]),
)
def test_implementations_agree_with_the_reference_at_any_size(name, sizes, mask, mean_length, p):
    (batch, queries, keys), draw = sizes, Inputs(CPU, torch.float32)
    q, k, v = (draw.activation(batch, *shape, 8) for shape in [(2, queries), (1, keys), (1, keys)])
    call = Call(q, k, v, causal=mask[0], window=mask[1])
    if mean_length:
        call.kwargs["documents"] = (draw.integers(batch, keys, below=mean_length) == 0).cumsum(1)
    if name != "sdpa":
        call.kwargs |= {"p": p, "dropout_key": draw.key()}
    got = results(orthotrain.implementation("attention", name), call)
    assert_close(got, results(OP.reference, call), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["flash", "native"])
@pytest.mark.parametrize(
    "hiding", [{"window": 100}, {"documents": torch.tensor([[0] * 130 + [1] * 254, [0] * 384])}]
)
def test_hidden_tiles_are_never_read(name, hiding):
    """Masking the first tile's NaN would spread it. The second sample must not make it be read."""
    q, k, v = (Inputs(CPU, torch.float32).activation(2, 1, 384, 8) for _ in "qkv")
    v.detach()[0, :, :128] = torch.nan
    call = Call(q, k, v, p=0.1, dropout_key=DropoutKey(0), **hiding)
    out, dq, _, _ = results(orthotrain.implementation("attention", name), call)
    assert out[0, :, 256:].isfinite().all()
    assert dq[0, :, 256:].isfinite().all()


@pytest.mark.parametrize("name", ["composed", "flash", "native", "sdpa"])
def test_one_compiled_graph_serves_any_documents(name):
    torch.compiler.reset()
    attend, draw = orthotrain.implementation("attention", name), Inputs(CPU, torch.float32)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for length, stance in (5, "default"), (11, "fail_on_recompile"):
        documents = torch.arange(20)[None] // length
        call = Call(*(draw.activation(1, 2, 20, 8) for _ in "qkv"), window=7, documents=documents)
        with torch.compiler.set_stance(stance):
            assert_close(results(compiled, call), results(OP.reference, call))


def test_a_plugin_that_knows_neither_argument_declines_them():
    def released(q, k, v, *, causal=True, scale=None, p=0.0, dropout_key=None, **others):
        return OP.reference(q, k, v, causal=causal, scale=scale, p=p, dropout_key=dropout_key)

    report = conformance("attention", released, case="one-[dt]*")
    assert {x.check.label: x.status for x in report.results} == {
        "one-token": "passed",
        "one-document": "skipped",
    }
    assert "doesn't take the argument documents" in report.results[1].reason
