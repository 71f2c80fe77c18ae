"""Whatever is typed or found on disk, a command runs or gives a short error, and loses nothing."""

import io
import json
import os
import shutil
import tempfile
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from orthotrain import Config
from tests.training.runs import SMALL, assert_same_weights, exit_status, train, write_corpus

EXAMPLES = int(os.environ.get("ORTHOTRAIN_EXAMPLES", 20))  # raise it for a longer search
QUICK = *SMALL, "trainer.steps=2", "trainer.eval_tokens=16", "plugins.tensorboard.enabled=false"

KEYS = [
    *Config().settings(),
    *("model", "experiment", "data", "trainer", "ops", "ops.attention", "ops.recompute"),
    *("plugins", "plugins.tensorboard.histograms", "model.options", "model.options.a", "nothing"),
    *("hydra.run.dir", "hydra.output_subdir", "hydra.job.chdir", "hydra/launcher", ""),
]
VALUES = [
    *("", "null", "0", "1", "-1", "0.5", "1e400", "nan", "-inf", str(2**63), str(10**30), "true"),
    *("a", "é\x1b", "os.path", "a.b:c", ".", "[]", "[1]", "[a,null]", "[[1]]", "[{a:1}]", "{}"),
    *("{a:1}", "[", "'", "???", "${a}", "${seed}", "${", "${model}", "${source:a}", "range(2)"),
]
NAMES = [
    *("", ".", "absent", "absent/a", "text.txt", "text.txt/a", "empty", "loop", "dangling"),
    *("~nouser/a", "x" * 300, "a/" * 2100, "a b,[c]=${d}", "a\nb", "-a", "\udce9", "*"),
    *("run", "run/checkpoints", "run/checkpoints/step-00000004", "run/result.json"),
]
PATH_USES = [
    *([f"{key}={{}}"] for key in ("data.path", "data.val_path", "data.tokenizer", "init_from")),
    *(["resume={}"], ["hydra.run.dir={}"], ["--config-dir={}"], ["--config-name={}"]),
    ["data.cache_dir={}", "data.path=text.txt"],
]
COMMANDS = [
    *(["train", *QUICK, *use] for use in PATH_USES),
    *(["eval", "--data=text.txt", "--", "{}"], ["eval", "run", "--data={}"]),
    *(["report", "--", "{}"], ["sample", "--max-tokens=2", "--", "{}"], ["replay", "--", "{}"]),
    *(["export", "--", "{}", "out"], ["export", "--", "run", "{}"]),
]
JSON_VALUES = [None, "a", -1, 0, 1.5, 10**400, float("nan"), True, [], [1], {}, {"a": 1}]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with a finished run of 4 steps, and things that are easily taken for one."""
    folder = tmp_path_factory.mktemp("home")
    write_corpus(folder / "text.txt", lines=5)
    (folder / "empty").mkdir()
    (folder / "loop").symlink_to("loop")
    (folder / "dangling").symlink_to("absent")
    train(folder / "run", "trainer.steps=4", "trainer.checkpoint_every=2")
    return folder


@contextmanager
def in_a_copy(home):
    """A name that is no folder would be looked for on the hub, so that is switched off."""
    offline = mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with offline, tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(home, Path(folder, "home"), symlinks=True)
        with chdir(copy):
            yield


def valuables():
    """The content of each file that can't be made again."""
    files = [Path("text.txt"), *Path("run").glob("checkpoints/*/*")]
    return {file.read_bytes() for file in files if file.is_file()}


def check(*argv, statuses=(0, 2)):
    before, errors = valuables(), io.StringIO()
    with redirect_stdout(io.StringIO()), redirect_stderr(errors):
        status = exit_status(*argv)
    message = errors.getvalue()
    assert status in statuses, message
    assert "Traceback" not in message
    if status:
        assert 0 < len(message.splitlines()) <= 14, message
    if status or "resume" not in " ".join(argv):  # a run that goes on replaces its old checkpoints
        assert before <= valuables()
    return status


@settings(max_examples=2 * EXAMPLES)
@given(st.sampled_from(["", "", "+", "++", "~"]), st.sampled_from(KEYS), st.sampled_from(VALUES))
def test_any_override(home, prefix, key, value):
    with in_a_copy(home):
        # A rate that is valid may still make the loss infinite, which is a failure and no mistake.
        check("train", *QUICK, f"{prefix}{key}={value}", statuses=(0, 1, 2))


@settings(max_examples=2 * EXAMPLES)
@given(st.sampled_from(COMMANDS), st.sampled_from(NAMES))
def test_any_path(home, command, name):
    with in_a_copy(home):
        check(*(word.replace("{}", name) for word in command))


def damage(file, how, place, value):
    content = file.read_bytes()
    at = place % max(len(content), 1)
    if how == "edit" and file.suffix == ".json":
        whole = json.loads(content)
        spots = list(json_spots(whole))
        owner, key = spots[place % len(spots)]
        owner[key] = value
        file.write_text(json.dumps(whole))
    elif how in ("edit", "flip"):
        file.write_bytes(
            content[:at] + bytes(x ^ 1 for x in content[at : at + 1]) + content[at + 1 :]
        )
    elif how == "cut":
        file.write_bytes(content[:at])
    elif how == "other JSON":
        file.write_text(json.dumps(value))
    else:
        file.unlink()
        if how == "folder":
            file.mkdir()


def json_spots(node):
    for key, value in node.items():
        yield node, key
        if isinstance(value, dict) and key != "vocab":
            yield from json_spots(value)


NEWEST = "checkpoints/step-00000004"
FILES = [
    *("config.json", "result.json", "train.log", ".lock", f"{NEWEST}/checkpoint.json") * 2,
    *(f"{NEWEST}/{name}" for name in ("config.json", "tokenizer.json", "model.safetensors")),
    *(f"{NEWEST}/optimizer.safetensors", "checkpoints/best-00000004/checkpoint.json"),
]


@settings(max_examples=EXAMPLES)
@given(
    st.sampled_from(FILES),
    st.sampled_from(["edit", "edit", "edit", "flip", "cut", "other JSON", "delete", "folder"]),
    st.integers(0, 10**5),
    st.sampled_from(JSON_VALUES),
)
@example("config.json", "other JSON", 0, [1])
@example(f"{NEWEST}/checkpoint.json", "edit", 3, 0)  # a number as the corpus's fingerprint
def test_any_damage_to_a_run(home, name, how, place, value):
    with in_a_copy(home):
        damage(Path("run", name), how, place, value)
        check("report", "run")
        check("eval", "run", "--data=text.txt")
        check("train", *QUICK, "hydra.run.dir=run", statuses=[2])
        if check("train", "resume=run") == 0 and name != "config.json":
            assert_same_weights(Path("run"), home / "run")
