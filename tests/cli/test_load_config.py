import json
import subprocess
import sys

import pytest

from orthotrain import Session, UsageError, load_config
from tests.training.runs import SMALL, assert_same_weights, exit_status, train


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_gives_the_commands_run_and_writes_nothing(tmp_path):
    settings = *SMALL, "experiment=modern", "seed=3"
    config = load_config(*settings)
    assert not any(tmp_path.iterdir())
    session = Session(config)
    for _ in range(config.trainer.steps):
        session.step()
    run = train(tmp_path / "command", *settings)
    assert_same_weights(session.save("loop"), run)
    assert load_config(f"resume={run}", "trainer.steps=9").model.width == 16


def test_no_call_leaves_a_trace_in_the_next():
    assert load_config("model=baby", "optimizer.lr=1e-3").named_settings() == {"optimizer.lr"}
    with pytest.raises(UsageError):
        load_config("seed=x")
    assert (load_config().model.layers, load_config().named_settings()) == (4, set())


def test_a_recipe_names_its_settings_as_its_file_has_them_now(tmp_path):
    (tmp_path / "experiment").mkdir()
    chosen = f"hydra.searchpath=[file://{tmp_path}]", "experiment=mine"
    for name in "layers", "heads":
        recipe = f"# @package _global_\nmodel:\n  {name}: 4\n"
        (tmp_path / "experiment/mine.yaml").write_text(recipe)
        assert load_config(*chosen).named_settings() == {f"model.{name}"}


def test_one_value_for_a_list_is_told_the_spelling():
    with pytest.raises(UsageError, match=r"written as \[a\]"):
        load_config("trainer.callbacks=mine.Average")


@pytest.mark.parametrize(
    "override",
    ["trainer.stpes=3", "trainer.steps=0", "ops.attention=flsh", "model=huge", "text", "seed=1,2"],
)
def test_a_mistake_gets_the_commands_error(override, capsys):
    assert exit_status("train", override) == 2
    with pytest.raises(UsageError) as raised:
        load_config(override)
    assert f"{raised.value}\n" == capsys.readouterr().err


def test_a_sweep_is_refused():
    with pytest.raises(UsageError, match="one config"):
        load_config("sweep=switches")


def test_it_works_inside_a_hydra_app_and_leaves_that_as_it_was(tmp_path):
    (tmp_path / "app.py").write_text("""
import json, hydra, orthotrain
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig

for name in "train", "schema":
    ConfigStore.instance().store(name, {"size": "baby"})

@hydra.main(version_base="1.2", config_name="train")
def main(theirs):
    layers = orthotrain.load_config(f"model={theirs.size}").model.layers
    after = HydraConfig.get().job.name, str(hydra.version.getbase()), hydra.compose("schema").size
    print(json.dumps([layers, *after]))

main()
""")
    done = subprocess.run([sys.executable, "app.py"], capture_output=True, text=True)
    assert json.loads(done.stdout or "null") == [6, "app", "1.2", "baby"], done.stderr
