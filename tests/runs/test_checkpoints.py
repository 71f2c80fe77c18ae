import json
import os
import re
import resource
import shutil
import signal
import zlib

import pytest

import orthotrain
from orthotrain import Listener, Session, Trainer
from tests.training.runs import (
    SMALL,
    assert_same_weights,
    checkpoints,
    curve,
    exit_status,
    last_checkpoint,
    losses,
    read_until,
    result,
    small_config,
    start_command,
    write_corpus,
)
from tests.training.scripted import resume, train


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Dropout and warm-up are on, and the run passes the end of an epoch."""
    corpus = write_corpus(tmp_path_factory.mktemp("corpus") / "squares.txt", lines=20)
    return f"data.path={corpus}", "model.dropout=0.2", "optimizer.warmup_steps=4"


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), *settings, "trainer.checkpoint_every=2")


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


@pytest.mark.parametrize(("name", "step"), [("SIGINT", 2), ("SIGTERM", 6)])
def test_a_signal_saves_and_resume_is_exact(name, step, saboteur, settings, unbroken, tmp_path):
    sabotage = f"plugins.saboteur.step={step}", f"plugins.saboteur.signal={name}"
    train(tmp_path, *settings, *sabotage, status=128 + signal.Signals[name])
    assert result(tmp_path)["status"] == "interrupted"
    assert result(tmp_path)["steps"] == last_checkpoint(tmp_path).step == step + 1
    resume(tmp_path)
    assert_same_weights(tmp_path, unbroken)
    assert curve(tmp_path) == curve(unbroken)
    assert result(tmp_path)["val_loss"] == result(unbroken)["val_loss"]


@pytest.mark.gpu
def test_resume_is_exact_on_a_gpu_too(saboteur, settings, tmp_path):
    """With enough tokens in a step that PyTorch's own embedding would sum with atomics."""
    on_gpu = *settings, "trainer.device=cuda", "trainer.batch_size=1024"
    sabotage = "plugins.saboteur.step=4", "plugins.saboteur.signal=SIGTERM"
    stopped = train(tmp_path / "stopped", *on_gpu, *sabotage, status=143)
    resume(stopped)
    assert_same_weights(stopped, train(tmp_path / "unbroken", *on_gpu))


class SignalWhenBuilt(Listener):
    def __init__(self):
        signal.raise_signal(signal.SIGTERM)


class SignalAtStart(Listener):
    def on_start(self, run):
        signal.raise_signal(signal.SIGTERM)


def test_a_signal_before_the_first_step_is_recorded_too(settings, unbroken, tmp_path):
    train(tmp_path, *settings, f"trainer.listeners=[{__name__}.SignalWhenBuilt]", status=143)
    assert result(tmp_path)["status"] == "interrupted"
    resume(tmp_path, "trainer.listeners=[]")
    assert_same_weights(tmp_path, unbroken)


def test_a_signal_as_training_is_announced_saves_the_first_step(settings, tmp_path):
    train(tmp_path, *settings, f"trainer.listeners=[{__name__}.SignalAtStart]", status=143)
    assert last_checkpoint(tmp_path).step == 1


def test_a_run_with_only_its_best_checkpoint_keeps_its_maths_too(copy, capsys):
    for folder in copy.glob("checkpoints/step-*"):
        shutil.rmtree(folder)
    resume(copy, "model.layers=3", status=2)
    assert "model.layers=3" in capsys.readouterr().err


def test_fp16_resumes_with_its_loss_scale(saboteur, tmp_path, monkeypatch):
    monkeypatch.setattr("orthotrain.optim.gradients.INITIAL_LOSS_SCALE", 2.0**24)
    whole = train(tmp_path / "whole", "trainer.precision=fp16")
    assert curve(whole, "train/loss_scale")[3][1] < 2.0**23
    parts = train(
        tmp_path / "parts", "trainer.precision=fp16", "plugins.saboteur.step=3", status=143
    )
    resume(parts)
    assert_same_weights(parts, whole)
    assert curve(parts, "train/loss_scale") == curve(whole, "train/loss_scale")


def test_the_real_command_survives_kills_and_keeps_its_folder_to_itself(settings, tmp_path, capsys):
    long = *settings, "trainer.steps=40", "trainer.checkpoint_every=2", "trainer.eval_every=7"
    folder = tmp_path / "killed"
    argv = "train", *SMALL, *long, f"hydra.run.dir={folder}", "resume=auto"
    for step, number in (6, signal.SIGKILL), (14, signal.SIGINT):
        with start_command(*argv) as process:
            try:
                read_until(process, f"step {step}/40")
                process.send_signal(signal.SIGSTOP)
                resume(folder, status=2)
                assert "Another process is already training" in capsys.readouterr().err
            finally:
                process.send_signal(number)
                process.send_signal(signal.SIGCONT)
            assert "Traceback" not in process.stdout.read()
        assert process.returncode == (130 if number == signal.SIGINT else -9)
    resume(folder)
    whole = train(tmp_path / "whole", *long)
    assert_same_weights(folder, whole)
    assert curve(folder) == curve(whole)
    assert checkpoints(folder) == checkpoints(whole)


def test_a_kill_at_any_moment_of_a_save_loses_nothing(settings, unbroken, tmp_path, monkeypatch):
    """A copy of the folder, taken between two file operations, is what a kill there leaves."""
    folder, moments = tmp_path / "run", []

    def copying(operation):
        def call(*args, **kwargs):
            moments.append(shutil.copytree(folder, tmp_path / f"moment-{len(moments)}"))
            return operation(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in "fsync", "rename", "unlink":
            patch.setattr(os, name, copying(getattr(os, name)))
        train(folder, *settings, "trainer.checkpoint_every=6", "trainer.keep_checkpoints=1")
    layouts = {tuple(path.relative_to(m) for path in sorted(m.rglob("*"))): m for m in moments}
    assert len(layouts) > 10
    for moment in layouts.values():
        Trainer.resuming(moment).fit()
        assert_same_weights(moment, unbroken)
        assert last_checkpoint(moment, "best").result.val_loss == result(moment)["best_val_loss"]


def test_the_last_few_and_the_best_are_kept_and_none_is_a_pickle(settings, tmp_path):
    every = "trainer.checkpoint_every=1", "trainer.eval_every=1", "trainer.keep_checkpoints=2"
    rising = "optimizer.lr=1", "optimizer.warmup_steps=8", "trainer.max_loss=100"
    train(tmp_path, *settings, *every, *rising)
    step, loss = min(curve(tmp_path, "val/loss"), key=lambda point: point[1])
    assert step < 7
    assert checkpoints(tmp_path) == [f"best-{step:08d}", "step-00000007", "step-00000008"]
    assert result(tmp_path)["best_val_loss"] == pytest.approx(loss)
    assert {file.suffix for file in tmp_path.glob("checkpoints/*/*")} == {".json", ".safetensors"}


@pytest.mark.parametrize("damage", ["flipped bit", "cut short", "missing", "empty manifest"])
def test_a_damaged_newest_checkpoint_is_passed_over(damage, copy, unbroken, capsys):
    file = copy / "checkpoints/step-00000008/optimizer.safetensors"
    data = file.read_bytes()
    match damage:
        case "flipped bit":
            file.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
        case "cut short":
            file.write_bytes(data[:100])
        case "missing":
            file.unlink()
        case "empty manifest":
            file.with_name("checkpoint.json").write_text("")
    resume(copy)
    assert "step-00000008 is damaged" in capsys.readouterr().err
    assert_same_weights(copy, unbroken)
    assert checkpoints(copy) == sorted([*checkpoints(unbroken), "damaged-00000008"])


def test_the_optimizers_state_is_checked_only_by_what_reads_it(copy, tmp_path, capsys):
    last = copy / "checkpoints/step-00000008"
    (last / "optimizer.safetensors").write_bytes(b"")
    checkpoint = orthotrain.open_checkpoint(copy)
    assert checkpoint.folder == last
    with pytest.raises(orthotrain.UsageError, match=r"optimizer\.safetensors is not as it was"):
        checkpoint.optimizer_state()
    train(tmp_path / "branch", f"branch_from={last}", "trainer.steps=9", status=2)
    assert "optimizer.safetensors is not as it was" in capsys.readouterr().err
    (last / "model.safetensors").write_bytes(b"")
    with pytest.raises(orthotrain.UsageError, match=r"model\.safetensors is not as it was"):
        orthotrain.open_checkpoint(last)


def test_a_run_with_no_sound_checkpoint_is_not_started_over(copy, capsys):
    for file in copy.glob("checkpoints/step-*/model.safetensors"):
        file.write_bytes(b"")
    resume(copy, status=2)
    assert "no earlier checkpoint" in capsys.readouterr().err


def test_a_full_disk_is_named_and_loses_no_checkpoint(copy, unbroken, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        resume(copy, "trainer.steps=12", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Free some disk space" in capsys.readouterr().err
    assert result(copy)["status"] == "failed"
    assert checkpoints(copy) == checkpoints(unbroken)
    resume(copy)
    assert (result(copy)["status"], result(copy)["steps"]) == ("finished", 12)


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("model.layers=3", "model.layers=3"),
        ("model=tiny", "model.width=128"),
        ("model.dropout=0.1", "model.dropout=0.1"),  # the default, but not the run's
        ("seed=1", "seed=1"),
        ("optimizer.lr=0.1", "optimizer.lr=0.1"),
        ("trainer.batch_size=8", "trainer.batch_size=8"),
        ("data.path=null", "another corpus (data.path"),
        ("trainer.steps=5", "trainer.steps=5"),
    ],
)
def test_a_change_to_the_maths_is_refused_by_name(override, named, copy, unbroken, capsys):
    assert exit_status("train", f"resume={copy}", override) == 2
    assert named in capsys.readouterr().err
    for name in "result.json", "config.json":
        assert (copy / name).read_bytes() == (unbroken / name).read_bytes()


def test_a_checkpoint_or_a_model_is_not_taken_for_a_runs_folder(copy, tmp_path, capsys):
    checkpoint, model = copy / "checkpoints/step-00000008", tmp_path / "llama"
    model.mkdir()
    (model / "config.json").write_text('{"model_type": "llama"}')
    for folder in checkpoint, model:
        before = (folder / "config.json").read_bytes()
        resume(folder, status=2)
        train(folder, status=2)
        assert capsys.readouterr().err.count("init_from") == 2
        assert (folder / "config.json").read_bytes() == before


@pytest.mark.parametrize("version", ["format_version", "mask_version"])
def test_another_version_is_refused(version, copy, capsys):
    file = copy / "checkpoints/step-00000008/checkpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {version: 3}))
    resume(copy, status=2)
    assert version.replace("_", " ") in capsys.readouterr().err


def test_a_run_resumes_with_other_switches_and_a_moved_corpus(
    copy, unbroken, tmp_path, monkeypatch
):
    shutil.rmtree(copy / "checkpoints/step-00000008")
    write_corpus(tmp_path / "moved.txt", lines=20)
    monkeypatch.chdir(tmp_path)
    switches = "ops.attention=composed", "ops.recompute=on", "trainer.micro_batch_size=3"
    resume("copy", *switches, "data.path=moved.txt")
    assert result(copy)["ops"]["recompute"] == "on"
    assert losses(copy) == pytest.approx(losses(unbroken), abs=1e-5)
    assert_same_weights(copy, unbroken, atol=1e-5)
    assert not (tmp_path / "runs").exists()


def test_raising_the_steps_extends_a_run_and_says_how(copy, capsys):
    resume(copy, "trainer.steps=12")
    printed = capsys.readouterr().out
    assert "from 8 to 12" in printed
    assert "the rate was 0.0001 at step 8, and will be 0.000378" in printed
    assert [step for step, _ in curve(copy)] == list(range(1, 13))


@pytest.mark.parametrize("eval_every", [0, 2])
def test_a_run_cut_short_to_its_checkpoint_is_validated_there(eval_every, saboteur, tmp_path):
    train(tmp_path, f"trainer.eval_every={eval_every}", "plugins.saboteur.step=2", status=143)
    resume(tmp_path, "trainer.steps=3")
    assert result(tmp_path)["status"] == "finished"
    assert curve(tmp_path, "val/loss")[-1] == (3, pytest.approx(result(tmp_path)["val_loss"]))


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def test_a_later_releases_fields_are_no_damage(copy, unbroken, capsys):
    newest = copy / "checkpoints/step-00000008"
    edit_json(newest / "checkpoint.json", lambda x: x.update(new=1) or x["result"].update(new=2))
    assert last_checkpoint(copy).step == 8

    edit_json(newest / "config.json", lambda x: x["trainer"].update(novelty=True))
    checksum = {"config.json": zlib.crc32((newest / "config.json").read_bytes())}
    edit_json(newest / "checkpoint.json", lambda x: x["crc32"].update(checksum))
    resume(copy, status=2)
    assert re.search("newer release.*novelty", capsys.readouterr().err)
    assert checkpoints(copy) == checkpoints(unbroken)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.update(step=7),
        lambda x: x["result"].update(steps=7),
        lambda x: x["result"].update(best_val_loss=0.5),
        lambda x: x["crc32"].pop("model.safetensors"),
        lambda x: (x.pop("record_crc32"), x.update(step=7), x["result"].update(steps=7)),
    ],
)
def test_a_changed_value_in_the_manifest_is_noticed(change, copy, capsys):
    edit_json(copy / "checkpoints/step-00000008/checkpoint.json", change)
    assert Session(Trainer.resuming(copy).config).steps_taken == 6


@pytest.mark.parametrize("steps", [5, 8])
def test_the_best_is_of_the_steps_that_stand(steps, tmp_path):
    """The run is killed at step 7, with a checkpoint at 4 and its best so far at 6."""

    class Kill(Listener):
        def on_step(self, run, metrics):
            if run.step == 7:
                shutil.copytree(run.folder, tmp_path / "killed")

    config = small_config(checkpoint_every=4, eval_every=2)
    Trainer(config, tmp_path / "whole", listeners=[Kill()]).fit()
    folder = tmp_path / "killed"
    assert checkpoints(folder) == ["best-00000004", "best-00000006", "step-00000004"]
    resume(folder, f"trainer.steps={steps}")
    step, lowest = min(curve(folder, "val/loss"), key=lambda point: point[1])
    assert result(folder)["best_val_loss"] == pytest.approx(lowest)
    assert last_checkpoint(folder, "best").step == step <= steps
    assert ("abandoned-00000006" in checkpoints(folder)) == (steps == 5)
