"""The default launcher, which runs jobs side by side."""

import json
import multiprocessing
import os
import pty
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import orthotrain
from tests.training.runs import (
    SMALL,
    assert_same_weights,
    curve,
    exit_status,
    read_until,
    result,
    start_command,
    sweep,
    train,
    wait_until,
)

PLAIN = "ops.attention=composed", "model.layers=1"  # quick to start


@pytest.fixture
def cores(monkeypatch):
    """Sets how many jobs' threads the machine has room for."""

    def set_cores(jobs):
        cpus = range(jobs * torch.get_num_threads())
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: cpus)
        monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))

    return set_cores


def is_training(job):
    return (job / "train.log").exists() and "step 2/" in (job / "train.log").read_text()


def sample_of(job):
    return (job / "train.log").read_text().split("Sample:")[1].rpartition("\n[")[0]


def test_jobs_of_one_process_equal_runs_alone_and_say_that_they_shared(cores, tmp_path, capsys):
    cores(1)
    folder, settings = tmp_path / "sweep", (*PLAIN, "trainer.steps=60", "trainer.eval_every=25")
    settings += ("trainer.sample_tokens=9",)
    sweep(folder, *settings, "seed=0,1,2", "plugins.sweeps.jobs=2")
    printed = capsys.readouterr().out
    assert printed.index("[1] step 1/") < printed.index("[0] Finished")
    assert printed.index("Finished") < printed.index("[2] Training")
    for seed in 1, 2:
        job, alone = folder / str(seed), train(tmp_path / str(seed), *settings, f"seed={seed}")
        assert_same_weights(job, alone)
        assert (result(job)["shared"], result(alone)["shared"]) == (True, False)
        assert curve(job, "perf/shared")
        log = (job / "train.log").read_text()
        assert (log.count("Training"), log.count("step 60/60  loss")) == (1, 1)
        assert sample_of(job) == sample_of(alone)
        assert f"(both shared with other jobs), in {job}" in log
    capsys.readouterr()
    assert exit_status("report", tmp_path, "--json") == 0
    assert [row["shared"] for row in json.loads(capsys.readouterr().out)] == [0, 0, 1, 1, 1]


class Restless(orthotrain.Block):
    """Draws from each global generator, and keeps a count in a global of its own."""

    built = 0

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        Restless.built += 1

    def forward(self, branch, *args):
        noise = random.random() + np.random.rand() + torch.rand(()).item() + Restless.built
        return super().forward(branch + 0.01 * noise * self.training, *args)


def test_a_job_with_code_of_its_own_has_a_new_process(cores, tmp_path, monkeypatch):
    cores(2)
    settings = *PLAIN, f"model.block={__name__}.Restless"
    sweep(tmp_path / "sweep", *settings, "seed=0,1,2", "plugins.sweeps.jobs=8")
    monkeypatch.setattr(Restless, "built", 0)
    assert_same_weights(tmp_path / "sweep/2", train(tmp_path / "alone", *settings, "seed=2"))


class Greedy(orthotrain.Listener):
    """Seed 0 has room at its second attempt, and seed 1 never has."""

    def on_step(self, run, metrics):
        if run.step == 5 and (run.config.seed == 1 or not Path("tried").exists()):
            Path("tried").touch()
            raise torch.OutOfMemoryError("CUDA out of memory.")


def test_a_job_that_runs_out_of_memory_beside_others_goes_on_alone(cores, tmp_path, capsys):
    cores(2)
    settings = *PLAIN, "trainer.checkpoint_every=2"
    greedy = f"trainer.listeners=[{__name__}.Greedy]", "hydra.job.chdir=true"
    sweep(tmp_path / "sweep", *settings, *greedy, "seed=0,1", status=1)
    fits, never = (result(tmp_path / "sweep" / job) for job in "01")
    assert (fits["status"], fits["shared"], never["status"]) == ("finished", False, "failed")
    assert "out of memory" in never["error"]
    assert "Resuming from step 4" in (tmp_path / "sweep/0/train.log").read_text()
    assert_same_weights(tmp_path / "sweep/0", train(tmp_path / "alone", *settings))


def test_a_crash_costs_the_other_jobs_of_its_process_nothing(cores, tmp_path, capsys):
    def crash():
        wait_until((folder / "1/train.log").exists, seconds=120)
        while not is_training(folder / "1"):
            time.sleep(0.005)
        for child in multiprocessing.active_children():
            os.kill(child.pid, signal.SIGSEGV)

    cores(1)
    folder, settings = tmp_path / "sweep", (*PLAIN, "trainer.steps=100")
    threading.Thread(target=crash, daemon=True).start()
    sweep(folder, *settings, "seed=0,1", "plugins.sweeps.jobs=2")
    assert capsys.readouterr().err.count("will go on alone") == 2
    assert_same_weights(folder / "1", train(tmp_path / "alone", *settings, "seed=1"))


@pytest.mark.parametrize(
    ("send", "number", "jobs"), [(os.killpg, signal.SIGINT, "012"), (os.kill, signal.SIGTERM, "0")]
)
def test_a_signal_saves_every_running_job_and_starts_no_more(send, number, jobs, tmp_path):
    settings = *SMALL, *PLAIN, "seed=0,1,2,3", "trainer.steps=100000", f"hydra.sweep.dir={tmp_path}"
    limit = "plugins.sweeps.jobs=3" if len(jobs) == 3 else "hydra.sweeper.max_batch_size=1"
    with start_command("train", "-m", *settings, limit) as process:
        try:
            for _ in jobs:
                read_until(process, "step 2/")
        finally:
            send(process.pid, number)
        printed = process.stdout.read()
    assert process.returncode == 128 + number, printed
    assert sorted(path.name for path in tmp_path.iterdir()) == [*jobs, "multirun.yaml"]
    for job in (tmp_path / name for name in jobs):
        assert result(job)["status"] == "interrupted"
        assert (job / f"checkpoints/step-{result(job)['steps']:08d}").is_dir()
    assert "resume=auto" in printed
    assert "Traceback" not in printed


def test_a_terminal_shows_one_bar_and_none_of_the_jobs_steps(tmp_path):
    ours, theirs = pty.openpty()
    argv = "train", "-m", *SMALL, *PLAIN, "seed=0,1", f"hydra.sweep.dir={tmp_path}"
    command, shown = [sys.executable, "-m", "orthotrain", *argv], b""
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=variables) as process:
        os.close(theirs)
        with suppress(OSError):  # every process has closed the terminal
            while text := os.read(ours, 4096):
                shown += text
    os.close(ours)
    assert process.returncode == 0
    assert b"of 2 jobs have ended" in shown
    assert b"Job 1 finished" in shown
    assert b"step 8/8" not in shown
    assert "step 8/8" in (tmp_path / "1/train.log").read_text()


def test_a_bad_value_is_refused_before_any_job_starts(tmp_path, capsys):
    for bad in "seed=0,1,x", "plugins.sweeps.jobs=0", "plugins.sweeps.jobs=1,2":
        sweep(tmp_path, "optimizer.lr=0.1,0.2", bad, status=2)
        assert bad.partition("=")[0] in capsys.readouterr().err
    assert not (tmp_path / "0").exists()


def note_place(config, folder):
    began = time.time()
    time.sleep(1)
    place = os.environ["CUDA_VISIBLE_DEVICES"], began, time.time()
    (folder / "place.json").write_text(json.dumps(place))


def test_jobs_spread_over_the_gpus_as_far_as_memory_allows(tmp_path, monkeypatch):
    """Each of two simulated cards has room for one job of `baby`."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    card = SimpleNamespace(total_memory=12 * 2**30)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda index: card)
    jobs = "model=baby", "trainer.compile=true", "seed=0,1,2", f"hydra.sweep.dir={tmp_path}"
    orthotrain.run_command(
        orthotrain.Command("train", orthotrain.Config, note_place), ["-m", *jobs]
    )
    *first, (gpu, began, _) = (
        json.loads((tmp_path / f"{n}/place.json").read_text()) for n in "012"
    )
    ends = {gpu: ended for gpu, _, ended in first}
    assert ends.keys() == {"4", "7"}
    assert began > ends[gpu]


def test_a_job_keeps_the_gpu_that_hydra_sets_for_it(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    jobs = "trainer.compile=true", "+hydra.job.env_set.CUDA_VISIBLE_DEVICES='7'"
    command = orthotrain.Command("train", orthotrain.Config, note_place)
    orthotrain.run_command(command, ["-m", *jobs, f"hydra.sweep.dir={tmp_path}"])
    assert json.loads((tmp_path / "0/place.json").read_text())[0] == "7"


def test_a_job_whose_folder_cannot_be_made_lets_the_running_ones_finish(cores, tmp_path):
    cores(2)
    (tmp_path / "1").touch()
    assert exit_status("train", "-m", *SMALL, *PLAIN, "seed=0,1", f"hydra.sweep.dir={tmp_path}")
    assert result(tmp_path / "0")["status"] == "finished"


def refuse(config, folder):
    class Local(orthotrain.UsageError):
        pass

    raise Local("This can't be pickled.")


def test_an_error_that_cannot_be_pickled_ends_its_job(tmp_path):
    command = orthotrain.Command("train", orthotrain.Config, refuse)
    with pytest.raises(orthotrain.RunFailed, match="This can't be pickled"):
        orthotrain.run_command(command, ["-m", "trainer.device=cpu", f"hydra.sweep.dir={tmp_path}"])


def test_a_warm_process_keeps_little_of_a_larger_jobs_memory(cores, tmp_path):
    cores(1)
    sizes = "model.width=16,768,16", "model.sequence_length=64", "trainer.batch_size=8"
    sweep(tmp_path, PLAIN[0], *sizes, "trainer.steps=2", "trainer.preflight=false")
    first, large, last = (result(tmp_path / job)["peak_memory_bytes"] for job in "012")
    assert last - first < (large - first) / 10, (first, large, last)
