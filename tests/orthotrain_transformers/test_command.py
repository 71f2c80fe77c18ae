import subprocess
import sys

import huggingface_hub
import pytest

from orthotrain import install_command
from orthotrain.cli import main


@pytest.fixture
def gate(tmp_path, capsys):
    """Runs the command, and gives its exit status and what it printed."""

    def run(name, *overrides):
        where = f"hydra.run.dir={tmp_path / 'out'}", "trainer.device=cpu"
        with pytest.raises(SystemExit) as stop:
            main(["gate", f"subject=transformers:{name}", *where, *overrides])
        return stop.value.code, *capsys.readouterr()

    return run


def test_a_hub_name_needs_only_its_config(gate, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3", "torch_dtype": "bfloat16"}')
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *x, revision: asked.append(x) or tmp_path / x[1]
    )
    status, out, _ = gate("Qwen/Qwen3-0.6B", 'gate.only="batching=packed use_cache=true"')
    assert asked == [("Qwen/Qwen3-0.6B", "config.json")]
    assert status == 1
    assert "Pack only with use_cache=False" in " ".join(out.split())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lama", "Did you mean llama"),
        ("vit:causal", "has no causal head for the type vit. Name one of its heads"),
        ("vit:imag", "imag is not a head"),
        ("Qwen/Qwen3-0.6B", "no route"),
        ("{folder}", "has no config.json"),
        ("{folder}/broken", "isn't a Transformers config"),
    ],
)
def test_a_bad_name_gets_a_short_error_and_status_2(gate, tmp_path, monkeypatch, name, message):
    def unreachable(*_, revision):
        raise ConnectionError("no route\nto the hub")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "config.json").write_text("{")
    status, _, error = gate(name.format(folder=tmp_path))
    assert (status, error.count("\n")) == (2, 1 + (message == "no route"))  # a line on what to do
    assert message in error


def test_a_hub_name_may_have_a_revision(gate, monkeypatch):
    def download(repository, name, revision=None):
        raise ConnectionError(f"{repository} at {revision}")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert "org/model at v2" in gate("org/model@v2")[2]


def test_a_missing_extra_gets_one_line_and_status_2(gate, monkeypatch):
    monkeypatch.setattr("orthotrain_transformers.find_spec", lambda name: None)
    status, _, error = gate("llama")
    assert (status, error.count("\n")) == (2, 1)
    assert error.endswith(install_command("transformers") + "\n")


def test_transformers_is_imported_only_when_it_is_used():
    script = """
import sys, torch, orthotrain
model, batch = torch.nn.Linear(2, 2), torch.eye(2)
orthotrain.gate_model(model, batch, lambda m, x: m(x).sum(), switches=["micro_batches"])
assert "orthotrain_transformers" in sys.modules and "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
