import json
import subprocess
import sys
from pathlib import Path

import pytest

from orthotrain.cli import main
from tests.huggingface.commands import train


def read(path):
    return json.loads(Path(path).read_text())


def test_a_new_plugin_installs_gates_benchmarks_and_trains(site):
    main(["new-plugin", "work/My-Norm"])
    site.pip_install("work/My-Norm")
    named = "ops.rmsnorm=my_norm", "trainer.device=cpu"

    main(["gate", *named, "gate.level=brief", "gate.op=rmsnorm", "hydra.run.dir=gate"])
    assert read("gate/gates.json")["passed"] > 20

    quick = "bench.workloads=768x128", "bench.peers=pytorch", "bench.seconds=0"
    main(["bench", *named, *quick, "hydra.run.dir=bench"])
    timed = [row["name"] for row in read("bench/bench.json")["results"] if row["forward_ms"]]
    assert timed == ["composed", "my_norm", "pytorch"]

    mine = read(train(Path("mine"), "experiment=my_norm") / "result.json")
    built_in = read(train(Path("built-in")) / "result.json")
    assert mine["ops"]["rmsnorm"] == "my_norm"
    assert read("mine/config.json")["plugins"]["my_norm"] == {"save_scale": False}
    assert mine["val_loss"] == pytest.approx(built_in["val_loss"], abs=1e-4)

    own_tests = [sys.executable, "-m", "pytest", "-q", "-k", "conformance and odd", "work/My-Norm"]
    assert " passed" in subprocess.run(own_tests, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("name", ["2fast", "a b", "naïve", "auto", "fused", "torch", "conf", "_"])
def test_a_name_that_would_not_work_is_refused(site, name):
    with pytest.raises(SystemExit, match="2"):
        main(["new-plugin", name])
    assert not Path(name).exists()


def test_nothing_is_overwritten(site, capsys):
    Path("mine").mkdir()
    Path("mine/README.md").write_text("notes")
    with pytest.raises(SystemExit, match="2"):
        main(["new-plugin", "mine"])
    assert "already exists" in capsys.readouterr().err
    assert [path.read_text() for path in Path("mine").iterdir()] == ["notes"]
