"""Windows and documents in the Triton attention, where the gates' cases don't reach."""

import importlib
import random

import pytest
import torch
from torch.testing import assert_close

from orthotrain import BUILT_IN_OPS, Call, DropoutKey, Inputs, visible_keys
from orthotrain.system.graphs import Graphed
from tests.orthotrain_triton.calls import KEY, results

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
REFERENCE = BUILT_IN_OPS["attention"].reference


@pytest.fixture
def flash(device):
    return importlib.import_module("orthotrain_triton.attention")


@pytest.mark.parametrize(
    ("queries", "causal", "window"), [(2700, True, None), (300, True, 1500), (2900, False, None)]
)
def test_the_table_holds_each_span_and_each_token_once(
    flash, device, monkeypatch, queries, causal, window
):
    """One document takes several steps to search, and the ids decrease, which nothing checks."""
    monkeypatch.setattr("orthotrain_triton.flash.sight.SORTED_BLOCKS", 8)
    keys, lengths = 2700, torch.tensor([1, 127, 2300, 200, 72])
    documents = torch.tensor([5, 3, 5, 7, 7]).repeat_interleave(lengths)[None].to(device)
    lead = keys - queries if causal else keys
    table = documents.new_empty((1, 2, 3, -(-max(queries, keys) // 128) * 128), dtype=torch.int32)
    flash.fill_table(table, documents, queries, keys, lead, window)
    table = table[0].cpu().long()

    seen = visible_keys(queries, keys, causal=causal, window=window, documents=documents.cpu())
    (first, stop), key, query = seen[:, 0, :, None], torch.arange(keys), torch.arange(queries)
    assert torch.equal(table[0, :2, :queries], seen[:, 0])
    first_query, stop_query = table[1, :2, None, :keys]
    seen_by = (first_query <= query[:, None]) & (query[:, None] < stop_query)
    assert torch.equal(seen_by, (first <= key) & (key < stop))
    for order, tokens in zip(table[:, 2], (queries, keys), strict=True):
        padded = -(-tokens // 128) * 128
        assert torch.equal(order[:padded].sort().values, torch.arange(padded))


@pytest.mark.parametrize("seed", range(24))
def test_on_hopper_each_sum_of_dq_passes_through_consecutive_tasks(flash, device, seed):
    """A gap would make a task wait for ever, and a tile with no task would be left unset."""
    list_tasks = importlib.import_module("tests.orthotrain_triton.shares_kernel").list_tasks
    pick = random.Random(seed)
    queries, keys = (pick.choice([128, 512, pick.randint(65, 700)]) for _ in "qk")
    causal = seed % 3 > 0
    window = pick.randint(1, 200) if seed % 3 == 2 else None
    sight = queries, keys, keys - queries if causal else keys, window
    documents = table = None
    if seed in (3, 7, 11):  # filling the table is slow in the interpreter
        documents = torch.tensor([[pick.random() < 0.01 for _ in range(keys)]]).cumsum(1)
        shape = 1, 2, 3, -(-max(queries, keys) // 128) * 128
        table = torch.empty(shape, dtype=torch.int32, device=device)
        flash.fill_table(table, documents.to(device), *sight)
    tasks = torch.empty(-(-keys // 128), 4, dtype=torch.int32, device=device)
    list_tasks[(len(tasks),)](tasks, *sight, table)

    begin, end, first_from, last_until = tasks.T.tolist()
    seen = visible_keys(queries, keys, causal=causal, window=window, documents=documents)
    first, stop = seen.reshape(2, queries)
    assert max(end) < queries + 64
    for query in range(0, queries, 64):
        chain = [task for task in range(len(tasks)) if begin[task] <= query < end[task]]
        assert chain == list(range(chain[0], chain[-1] + 1))
        assert [task for task in chain if query >= first_from[task]] == chain[:1]
        assert [task for task in chain if query < last_until[task]] == chain[-1:]
        within = (first >= 128 * chain[0]) & (stop <= 128 * (chain[-1] + 1))
        assert (within | (first >= stop))[query : query + 64].all()


@pytest.mark.parametrize("hiding", ["window", "documents"])
def test_hidden_tiles_are_never_read(kernel, device, hiding):
    """Masking a tile of NaN would spread it. The window is short enough for the mask to wrap."""
    draw, length = Inputs(device, torch.float16), 640
    value = {"window": 60, "documents": torch.arange(length, device=device)[None] // 100}[hiding]
    q, k, v = (draw.activation(1, 1, length, 16) for _ in "qkv")
    call = Call(q, k, v, p=0.3 * (hiding == "window"), dropout_key=KEY, **{hiding: value})
    expected = results(REFERENCE, call)
    for x in q, v:
        x.detach()[:, :, :64] = x.detach()[:, :, -64:] = torch.nan
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        got = results(kernel("attention"), call)
    middle = [[x[:, :, 256:384] for x in tensors] for tensors in (got, expected)]
    assert_close(*middle, rtol=5e-3, atol=5e-3)
    if hiding == "window":
        assert next(x for x in saved if x.dtype == torch.int32).shape == (1, 16, length)


def test_the_mask_of_hidden_blocks_is_left_unset(flash, device, monkeypatch):
    outputs = flash._outputs
    monkeypatch.setattr(flash, "_outputs", lambda *args: [x.fill_(7) for x in outputs(*args)])
    q = Inputs(device, torch.float16).normal(1, 1, 256, 16).half()
    documents = torch.arange(256, device=device)[None] // 128
    bits = flash._forward(q, q, q, KEY.tensor(device), documents, 0, 0.5, True, None, 1.0)[2]
    unset = (bits == 7).view(2, 4, 2, 128).float().mean((1, 3))
    assert unset.tolist() == [[0, 1], [1, 0]]


def test_compiled_whole_it_takes_a_window_and_documents(kernel, device):
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(kernel("attention"), fullgraph=True, backend=backend)
    for length in 40, 50:  # the second makes the length symbolic
        qkv = (Inputs(device, torch.float16).activation(1, 1, length, 16) for _ in "qkv")
        documents = torch.arange(length, device=device)[None] // 15
        call = Call(*qkv, window=9, documents=documents)
        assert_close(results(compiled, call), results(kernel("attention"), call), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
def test_each_replay_of_a_graph_reads_its_own_documents(kernel, device, dim):
    draw, attend = Inputs(device, torch.bfloat16), kernel("attention")
    documents = torch.zeros(2, 1500, dtype=torch.int64, device=device)
    qkv = [draw.activation(2, heads, 1500, dim) for heads in (4, 2, 2)]

    def work(documents):
        leaves = (x.detach().requires_grad_() for x in qkv)
        return results(attend, Call(*leaves, documents=documents, p=0.1, dropout_key=key))

    key = DropoutKey(7).snapshot(device)
    graphed = Graphed(lambda: work(documents), device)
    for mean_length in 5, 50, 500, 5000, 200:
        documents.copy_((draw.integers(2, 1500, below=mean_length) == 0).cumsum(1))
        assert_close(graphed(), work(documents.clone()), rtol=0, atol=0)
