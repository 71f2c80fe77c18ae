import json
import sys
from importlib.metadata import PathDistribution

import pytest

from orthotrain import DataConfig, UsageError, install_command, load_corpus, load_model
from orthotrain.system import extras

METADATA = """Name: orthotrain
Requires-Dist: torch>=2.11
Requires-Dist: pyarrow>=15; extra == "data"
Requires-Dist: backports.zstd>=1; extra == "data"
Requires-Dist: tokenizers>=0.22; extra == "hf"
"""
REQUIREMENTS = "pip install 'pyarrow>=15' 'backports.zstd>=1'"


@pytest.mark.parametrize(
    ("origin", "command"),
    [
        (None, REQUIREMENTS),
        ({"url": "file:///gone/orthotrain.whl", "archive_info": {}}, REQUIREMENTS),
        ({"url": "file:///repository", "vcs_info": {"vcs": "git"}}, REQUIREMENTS),
        ({"url": "file:///clone", "dir_info": {}}, REQUIREMENTS),
        (
            {"url": "file:///my%20clone", "dir_info": {"editable": True}},
            "pip install -e '/my clone[data]'",
        ),
    ],
)
def test_the_command_suits_the_way_orthotrain_was_installed(origin, command, tmp_path, monkeypatch):
    (tmp_path / "METADATA").write_text(METADATA)
    if origin:
        (tmp_path / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(extras, "distribution", lambda name: PathDistribution(tmp_path))
    assert install_command("data") == command


@pytest.mark.parametrize(
    ("package", "why"),
    [("absent.part", "isn't installed"), ("unsound", "No module named 'its_dependency'")],
)
def test_a_missing_extra_is_one_line_that_ends_in_the_command(package, why, tmp_path, monkeypatch):
    (tmp_path / "unsound.py").write_text("import its_dependency")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    with pytest.raises(UsageError, match=why) as raised:
        extras.import_extra(package, "This", "data")
    (line,) = str(raised.value).splitlines()
    assert line.endswith(install_command("data"))


def test_a_tokenizer_that_needs_the_extra_is_refused_in_that_line_alone(tmp_path, monkeypatch):
    (tmp_path / "tokenizer_config.json").write_text("{}")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError) as raised:
        load_corpus(DataConfig(tokenizer=str(tmp_path)))
    (line,) = str(raised.value).splitlines()
    assert line.endswith(install_command("hf"))


def test_a_model_that_needs_the_extra_is_refused_with_its_command(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match=r"decoder can't be, needs the package") as raised:
        load_model(tmp_path)
    assert str(raised.value).endswith(f"Add the hf extra: {install_command('hf')}")
