import json
from pathlib import Path

import pytest

from orthotrain.cli import main
from tests.huggingface.commands import SMALL
from tests.registry.installing import offering


def bench(*overrides, device="cpu"):
    main(["bench", "bench.seconds=0", f"trainer.device={device}", "hydra.run.dir=out", *overrides])
    return json.loads(Path("out/bench.json").read_text())


def test_an_op_is_timed_beside_its_peers(site, capfd):
    record = bench("ops.attention=flash", "bench.workloads=12x*p0.1", "bench.peers=[pytorch,cudnn]")
    statuses = {row["name"]: row["status"] for row in record["results"]}
    timed, skipped = ["composed", "native", "flash", "pytorch"], ["sdpa", "cudnn"]
    assert statuses == dict.fromkeys(timed, "timed") | dict.fromkeys(skipped, "skipped")
    assert min(record["ceilings"].values()) > 0
    printed = capfd.readouterr()
    assert "skipped: its kernels draw their own masks" in printed.out
    assert "Measuring what the device can do" in printed.err
    assert Path("out/bench.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_implementation_fails_the_command(site, capsys):
    site.write("acme", offering('Implementation("swiglu", "wrong", torch.mul)'))
    with pytest.raises(SystemExit, match="1"):
        bench("ops.swiglu=wrong", "bench.workloads=768x*", "bench.peers=[]")
    assert "ops.swiglu=wrong: wrong: error" in capsys.readouterr().err


def test_a_step_is_timed_beside_llama(site):
    rows = bench("bench.suite=step", *SMALL, "bench.peers=[llama,llama-graphs]")["results"]
    graphs, ours, llama = rows
    assert (graphs["status"], graphs["note"]) == ("skipped", "it needs a GPU")
    assert ours["ops"]["attention"] == "native"
    for row in ours, llama:
        assert row["tokens_per_second"] == pytest.approx(12 * 16 / row["step_ms"] * 1000)
        assert 0 < row["activation_bytes"] < row["peak_memory_bytes"]
        assert min(row["utilisation"], row["first_step_seconds"]) > 0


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
    rows = {row["name"]: row for row in bench(*selection, device="cuda")["results"]}
    assert [(rows[x]["status"], rows[x]["note"]) for x in ("fused", "pytorch")] == [
        ("timed", "")
    ] * 2
    assert rows["fused"]["saved_bytes"] < 1024 < rows["pytorch"]["saved_bytes"]
