import json
import shlex
from pathlib import Path

import pytest

from orthotrain.cli import main
from tests.huggingface.commands import SMALL


def test_train_takes_the_winner_by_the_command_that_is_printed(site, capsys):
    Path("café ${x}.txt").write_text("to be or not to be " * 100)
    held = "ops.attention=composed", "data.path=café ${x}.txt", "trainer.device=cpu"
    main(["tune", *SMALL, *held, "tune.seconds=0", "hydra.run.dir=my tune"])
    printed = capsys.readouterr().out
    assert "0 failed" in printed
    tried = json.loads(Path("my tune/tune.json").read_text())["candidates"]
    assert [one["ops"]["recompute"] for one in tried[:3]] == ["off", "on", "selective"]
    assert {one["ops"]["mlp"] for one in tried} == {"native", "composed"}
    assert {one["ops"]["attention"] for one in tried} == {"composed"}

    _, *command = shlex.split(printed.splitlines()[-1])
    main([*command, "trainer.steps=1", "trainer.sample_tokens=0", "hydra.run.dir=run"])
    config = json.loads(Path("run/config.json").read_text())
    assert (config["model"]["width"], Path(config["data"]["path"]).name) == (32, "café ${x}.txt")
    assert json.loads(Path("run/result.json").read_text())["ops"] in [one["ops"] for one in tried]


def test_a_limit_that_nothing_meets_writes_no_config(site, capsys):
    held = "ops.attention=composed", "ops.recompute=off", "trainer.batch_size=2"
    with pytest.raises(SystemExit, match="2"):
        main(["tune", *SMALL, *held, "tune.seconds=0", "tune.memory_gib=1e-6", "hydra.run.dir=out"])
    assert "Nothing fits tune.memory_gib" in capsys.readouterr().err
    assert not Path("out/tuned.yaml").exists()
