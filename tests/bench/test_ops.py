import dataclasses
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import silu

import orthotrain
from orthotrain.bench.measuring import Ceilings
from orthotrain.bench.ops import OpBench
from orthotrain.bench.settings import BenchConfig, BenchSettings


def results(op, functions=None, **selection):
    """The rows of the op's first workload, by name."""
    offered = [orthotrain.Implementation(op, *pair) for pair in (functions or {}).items()]
    plugin = SimpleNamespace(orthotrain_implementations=orthotrain.hookimpl(lambda: offered))
    settings = BenchSettings(**{"seconds": 0, "peers": [], **selection})
    config = BenchConfig(bench=settings, trainer=orthotrain.TrainerConfig(device="cpu"))
    bench = OpBench(op, config, orthotrain.Registry({"acme": plugin}))
    bench.workloads = bench.workloads[:1]
    return {row.name: row for row in bench.run(Ceilings(1e9, 1e9), lambda: None)}


def test_only_a_right_result_is_timed():
    def out_of_memory(gate, up):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    functions = {
        "right": lambda gate, up: silu(gate) * up,
        "output": lambda gate, up: silu(gate) * up + 0.01,
        "gradient": lambda gate, up: silu(gate) * (1.01 * up - 0.01 * up.detach()),
        "nan": lambda gate, up: gate * up * torch.nan,
        "shape": lambda gate, up: (silu(gate) * up)[None],
        "raises": lambda gate, up: 1 / 0,
        "large": out_of_memory,
    }
    rows = results("swiglu", functions, implementations=list(functions))
    assert [name for name, row in rows.items() if row.forward_backward_ms] == ["right"]
    assert [name for name, row in rows.items() if row.status == "skipped"] == ["large"]
    assert all(rows[x].note.startswith("wrong") for x in ("output", "gradient", "nan", "shape"))
    assert rows["raises"].note.startswith("ZeroDivisionError")


def test_a_peer_is_checked_without_dropout_and_timed_with_it():
    own_masks = {"own": lambda x, *, p, key: torch.nn.functional.dropout(x, p)}
    rows = results("dropout", own_masks, peers="pytorch")
    assert rows["own"].status == "failed"
    assert rows["pytorch"].error == 0
    assert rows["eager"].saved_bytes == 0
    assert rows["pytorch"].saved_bytes >= 64 * 4096  # its mask


@pytest.mark.parametrize("op", ["rmsnorm", "swiglu", "add_norm", "mlp"])
def test_the_eager_peer_computes_the_op(op):
    rows = results(op, implementations=[], peers="pytorch")
    assert [(name, row.status) for name, row in rows.items()] == [("pytorch", "timed")]


def test_the_compiled_peer_is_one_graph(monkeypatch):
    compile = torch.compile  # Inductor takes too long on a CPU
    monkeypatch.setattr(torch, "compile", lambda f, **kw: compile(f, backend="eager", **kw))
    row = results("add_norm", implementations=[], peers="compiled")["compiled"]
    assert row.status == "timed", dataclasses.asdict(row)


def test_an_op_without_workloads_is_timed_on_its_cases():
    assert results("recompute", implementations=[True])["on"].status == "timed"
