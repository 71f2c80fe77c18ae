from pathlib import Path

import pytest
import torch

from orthotrain.cli import main
from tests.orthotrain_bench.commands import bench, by_name, written
from tests.registry.installing import offering

SMALLEST = "bench.workloads=[768x*,12x*]"


def test_an_op_is_timed_beside_its_peers(site, capfd):
    record = bench("ops.attention=flash", "bench.workloads=12x*p0.1", "bench.peers=[pytorch,cudnn]")
    statuses = {row["name"]: row["status"] for row in record["results"]}
    timed, skipped = ["composed", "native", "flash", "pytorch"], ["sdpa", "cudnn"]
    assert statuses == dict.fromkeys(timed, "timed") | dict.fromkeys(skipped, "skipped")
    assert min(record["ceilings"].values()) > 0
    printed = capfd.readouterr()
    assert "skipped: its kernels draw their own masks" in printed.out
    assert "attention: timing 12x" in printed.err
    assert "attention: timing" not in printed.out
    assert Path("out/bench.png").read_bytes().startswith(b"\x89PNG")


def test_only_a_right_result_is_timed_and_a_wrong_one_fails_the_command(site, capsys):
    functions = {
        "right": "silu(gate) * up",
        "output": "silu(gate) * up + 0.01",
        "gradient": "silu(gate) * (1.01 * up - 0.01 * up.detach())",
        "nan": "gate * up * torch.nan",
        "shape": "(silu(gate) * up)[None]",
        "raises": "1 / 0",
        "large": "torch.empty(1 << 60, dtype=torch.uint8)",
    }
    offered = (
        f'Implementation("swiglu", "{k}", lambda gate, up: {x})' for k, x in functions.items()
    )
    site.write("acme", "from torch.nn.functional import silu\n" + offering(*offered))
    names = ",".join(f"'{name}'" for name in functions)
    with pytest.raises(SystemExit, match="1"):
        bench("bench.ops=swiglu", SMALLEST, "bench.peers=[]", f"bench.implementations=[{names}]")
    assert "ops.swiglu=output: wrong: error" in capsys.readouterr().err
    rows = by_name(written())
    assert [name for name, row in rows.items() if row["forward_backward_ms"]] == ["right"]
    assert [name for name, row in rows.items() if row["status"] == "skipped"] == ["large"]
    assert all(rows[x]["note"].startswith("wrong") for x in ("output", "gradient", "nan", "shape"))
    assert rows["raises"]["note"].startswith("ZeroDivisionError")


def test_a_peer_is_checked_without_dropout_and_timed_with_it(site):
    own_masks = "lambda x, *, p, key: torch.nn.functional.dropout(x, p)"
    site.write("acme", offering(f'Implementation("dropout", "own", {own_masks})'))
    with pytest.raises(SystemExit, match="1"):
        bench("bench.ops=dropout", "bench.workloads=64x4096*", "bench.peers=pytorch")
    rows = by_name(written())
    assert rows["own"]["status"] == "failed"
    assert rows["pytorch"]["error"] == 0
    assert rows["eager"]["saved_bytes"] == 0
    assert rows["pytorch"]["saved_bytes"] >= 64 * 4096  # its mask


def test_the_eager_peer_computes_each_op(site):
    ops = "rmsnorm", "swiglu", "add_norm", "mlp"
    selection = f"bench.ops=[{','.join(ops)}]", "bench.implementations=[]", "bench.peers=pytorch"
    rows = bench(*selection, SMALLEST)["results"]
    assert {(x["op"], x["name"], x["status"]) for x in rows} == {
        (x, "pytorch", "timed") for x in ops
    }


def test_the_compiled_peer_is_one_graph(site, monkeypatch):
    quick = "functools.partial(torch.compile, backend='eager')"  # Inductor is slow on a CPU
    monkeypatch.setattr(torch, "compile", torch.compile)  # so that it is put back
    site.write("acme", f"import functools\ntorch.compile = {quick}\n{offering()}")
    selection = "bench.ops=add_norm", "bench.implementations=[]", "bench.peers=compiled"
    assert {row["status"] for row in bench(*selection, SMALLEST)["results"]} == {"timed"}


def test_an_op_without_workloads_is_timed_on_its_cases(site):
    rows = bench("bench.ops=recompute", "bench.implementations=true", "bench.peers=[]")["results"]
    assert {(row["name"], row["status"]) for row in rows} == {("on", "timed")}


@pytest.mark.parametrize(("answer", "message"), [("[]", "a dict"), ("{'compiled': 0}", "both")])
def test_a_mistake_in_a_hook_for_peers_is_named(site, capsys, answer, message):
    site.write("acme", f"@hookimpl\ndef orthotrain_op_peers(): return {answer}")
    with pytest.raises(SystemExit, match="2"):
        bench()
    printed = capsys.readouterr().err
    assert "acme" in printed
    assert message in printed


def test_the_125m_model_has_a_full_vocabulary(capsys):
    main(["bench", "model=125m", "--cfg", "job"])
    assert "vocab_size: 50304" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("bench.suite=all", "bench.suite=all is not valid"),
        ("bench.ops=layernorm", "among attention"),
        ("bench.peers=llama", "among pytorch"),
        ("bench.ops=dropout bench.implementations=flash", "among eager"),
        ("bench.ops=dropout bench.workloads=1x1", "matches none of 64x4096"),
        ("ops.dropout=fused", "can't run here"),
        ("bench.suite=step bench.lengths=[0]", "positive integers"),
        ("bench.suite=step bench.recompute=maybe", "ops.recompute=maybe is not installed"),
        ("bench.suite=step ops.attention=sdpa", "draw their own masks"),
        ("bench.suite=step data.path=absent.txt", "doesn't exist"),
    ],
)
def test_a_mistake_is_refused_before_any_timing(site, capsys, overrides, message):
    with pytest.raises(SystemExit, match="2"):
        bench(*overrides.split())
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out


@pytest.mark.gpu
def test_ops_are_replayed_as_graphs_on_a_gpu(site):
    selection = "bench.ops=dropout", "bench.workloads=2048x*", "bench.peers=pytorch"
    rows = by_name(bench(*selection, device="cuda"))
    assert [(rows[x]["status"], rows[x]["note"]) for x in ("fused", "pytorch")] == [
        ("timed", "")
    ] * 2
    assert rows["fused"]["saved_bytes"] < 1024 < rows["pytorch"]["saved_bytes"]
