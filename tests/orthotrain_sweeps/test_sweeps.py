import math
import os
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest
import yaml

from orthotrain import TrainerConfig
from orthotrain_sweeps import launchers
from orthotrain_sweeps.gpus import claimed_gpus
from tests.training.runs import (
    SMALL,
    assert_same_weights,
    exit_status,
    losses,
    read_until,
    result,
    start_command,
    sweep,
    train,
    wait_until,
)

PLAIN = "model.dropout=0", "ops.attention=composed"  # the quickest to start in a new process


def statuses(folder):
    return [result(path.parent)["status"] for path in sorted(folder.glob("*/result.json"))]


@contextmanager
def endless_sweep(folder, *overrides):
    settings = *SMALL, *PLAIN, "trainer.steps=1000000", "trainer.checkpoint_every=0", *overrides
    with start_command("train", "-m", *settings, f"hydra.sweep.dir={folder}") as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_for_steps(job, *, attempt=1):
    def is_training():
        attempts = log.read_text().split("Interrupted, and saved") if log.exists() else []
        return len(attempts) == attempt and "/1000000" in attempts[-1]

    log = job / "train.log"
    wait_until(is_training, seconds=120)


def descendants(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for path in lists for child in path.read_text().split()]
    return [one for child in children for one in (child, *descendants(child))]


reads_proc = pytest.mark.skipif(
    not Path("/proc/thread-self/children").exists(), reason="reads /proc"
)


def test_switches_give_one_curve_and_a_job_is_the_same_as_alone(tmp_path):
    settings = "model.dropout=0.2", "trainer.steps=20", "optimizer.lr=1e-3"
    argv = "train", "sweep=switches", *SMALL, *settings, f"hydra.sweep.dir={tmp_path / 'sweep'}"
    assert exit_status(*argv) == 0
    jobs = [tmp_path / "sweep" / str(number) for number in range(4)]
    ran = {(result(job)["ops"]["attention"], result(job)["ops"]["recompute"]) for job in jobs}
    assert len(ran) == 4
    for job in jobs:
        assert losses(job) == pytest.approx(losses(jobs[0]), abs=1e-4)
        assert not result(job)["shared"]
    plain = train(tmp_path / "plain", *settings, "model.dropout=0")
    assert losses(plain) != pytest.approx(losses(jobs[0]), abs=1e-3)
    last = train(tmp_path / "last", *settings, "ops.attention=flash", "ops.recompute=on")
    assert_same_weights(jobs[-1], last)


def test_a_job_does_not_inherit_the_peak_memory_of_the_one_before(tmp_path):
    one_by_one = "hydra.sweeper.max_batch_size=1"  # and so in one process
    sweep(tmp_path, "trainer.batch_size=4096,4", "trainer.steps=1", *PLAIN, one_by_one)
    large, small = (result(tmp_path / job)["peak_memory_bytes"] for job in "01")
    assert small < large - 50 * 2**20


def test_no_failure_stops_or_hides_another_job(saboteur, tmp_path, capsys):
    jobs = {
        "crash": "plugins: {saboteur: {step: 2, signal: SIGKILL}}",
        "declined": "ops: {dropout: fused}",
        "invalid": "optimizer: {beta1: 2}",
        "diverged": "optimizer: {lr: 1e30}",
        "fine": "seed: 1",
    }
    (tmp_path / "experiment").mkdir()
    for name, text in jobs.items():
        (tmp_path / f"experiment/{name}.yaml").write_text(f"# @package _global_\n{text}\n")
    folder, experiments = tmp_path / "sweep", f"experiment={','.join(jobs)}"
    one_by_one = "hydra.sweeper.max_batch_size=1"
    sweep(folder, experiments, *PLAIN, one_by_one, f"--config-dir={tmp_path}", status=1)
    assert statuses(folder) == ["failed", "declined", "failed", "failed", "finished"]

    summary = capsys.readouterr().err
    assert "1 of 5 jobs finished" in summary
    assert exit_status("report", folder) == 0
    report = capsys.readouterr().out
    causes = "killed by SIGKILL", "ops.dropout=fused can't run", "beta1=2.0", "not finite"
    for number, cause in enumerate(causes):
        assert cause in summary
        assert cause in report
        assert (folder / f"{number}/train.log").read_text().count(cause) == 1


def test_two_jobs_of_two_ranks_give_two_folders_with_one_writer_each(tmp_path):
    sweep(tmp_path, "trainer.processes=2", "model.dropout=0,0.2", "trainer.eval_every=4")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "multirun.yaml"]
    assert sorted(path.parent.name for path in tmp_path.rglob("events.*")) == ["0", "1"]
    assert result(tmp_path / "1")["processes"] == 2
    pairs = zip(losses(tmp_path / "0"), losses(tmp_path / "1"), strict=True)
    assert all(plain != dropped for plain, dropped in pairs)


def test_ctrl_c_saves_each_parallel_job_and_starts_no_more(tmp_path):
    launcher = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"
    settings = "seed=0,1,2", "trainer.steps=100000", *PLAIN, f"hydra.sweep.dir={tmp_path}"
    with start_command("train", "-m", *SMALL, *launcher, *settings) as process:
        try:
            read_until(process, "step 2/")
            read_until(process, "step 2/")
        finally:
            os.killpg(process.pid, signal.SIGINT)
        printed = process.stdout.read()
    assert process.returncode == 130, printed
    assert statuses(tmp_path) == ["interrupted", "interrupted"]
    assert len(list(tmp_path.glob("*/checkpoints/step-*"))) == 2
    assert result(tmp_path / "0")["shared"]
    assert "resume=auto" in printed
    assert "Traceback" not in printed


@reads_proc
@pytest.mark.parametrize(
    ("send", "number", "delay"),
    [(os.killpg, signal.SIGINT, 2), (os.kill, signal.SIGTERM, 0)],
)
def test_a_stopped_submitit_sweep_waits_for_saves_and_starts_no_more(send, number, delay, tmp_path):
    batches = "seed=0,1", "hydra.sweeper.max_batch_size=1"
    with endless_sweep(tmp_path, "hydra/launcher=submitit_local", *batches) as process:
        wait_for_steps(tmp_path / "0")
        trainer = descendants(process.pid)[-1]
        os.kill(trainer, signal.SIGSTOP)
        send(process.pid, number)
        time.sleep(delay)  # submitit's own patience is 1 s
        os.kill(trainer, signal.SIGCONT)
        printed, _ = process.communicate(timeout=60)
    assert process.returncode == 128 + number, printed
    assert "Job 0 interrupted" in printed
    assert "Traceback" not in printed
    assert len(list(tmp_path.glob("0/checkpoints/step-*"))) == 1
    assert not (tmp_path / "1").exists()


@reads_proc
def test_each_attempt_saves_when_preempted_or_out_of_time_and_the_next_resumes(tmp_path):
    launcher = "hydra/launcher=submitit_local", "hydra.launcher.timeout_min=10"
    with endless_sweep(tmp_path, *launcher, "resume=auto") as process:
        wait_for_steps(tmp_path / "0")
        os.kill(descendants(process.pid)[1], signal.SIGTERM)  # a preemption
        for attempt in 2, 3, 4:
            wait_for_steps(tmp_path / "0", attempt=attempt)
            _controller, *job = descendants(process.pid)
            for pid in job if attempt % 2 else job[:1]:  # a scheduler may warn every process
                os.kill(pid, signal.SIGUSR2)
        printed, _ = process.communicate(timeout=60)
    assert process.returncode == 1, printed
    assert "Job 0 reached its time limit" in printed
    assert "Traceback" not in printed
    assert (tmp_path / "0/train.log").read_text().count("Resuming from step") == 3


def test_joblib_jobs_save_and_stop_when_their_sweep_is_killed(tmp_path):
    launcher = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"
    with endless_sweep(tmp_path, *launcher, "seed=0,1,2") as process:
        for job in "01":
            wait_for_steps(tmp_path / job)
        process.kill()
        process.communicate(timeout=60)  # until every process has closed the pipe
    assert statuses(tmp_path) == ["interrupted", "interrupted"]
    assert len(list(tmp_path.glob("*/checkpoints/step-*"))) == 2


def test_the_summary_names_the_folders_of_resumed_runs(tmp_path, capsys):
    first, second = (train(tmp_path / name, *PLAIN) for name in "ab")
    sweep(tmp_path / "sweep", f"resume={first},{second}", *PLAIN)
    assert f"2 of 2 jobs finished, in {first}, {second}\n" in capsys.readouterr().out


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_launchers_run_jobs_and_report_failures(launcher, tmp_path, capsys):
    # The first job is refused before it gets a process, which would take seconds to start.
    settings = f"hydra/launcher={launcher}", "optimizer.beta1=2,0.9", *PLAIN
    sweep(tmp_path, *settings, status=1)
    assert "Job 0 failed" in capsys.readouterr().err
    assert statuses(tmp_path) == ["failed", "finished"]


def test_optuna_gets_validation_losses_and_outlasts_a_diverged_trial(tmp_path):
    search = "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1"
    storage = f"hydra.sweeper.storage=sqlite:///{tmp_path}/study.db"
    rates = "optimizer.lr=1e30,0.02,0.001"
    sweep(tmp_path, *search, storage, rates, *PLAIN, status=1)
    assert sorted(statuses(tmp_path)) == ["failed", "finished", "finished"]
    found = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert found["best_params"] == {"optimizer.lr": 0.02}
    assert found["best_value"] == min(result(tmp_path / j)["val_loss"] or math.inf for j in "012")


@pytest.mark.parametrize("example", ["grid", "modern", "optuna", "switches", "widths"])
def test_each_example_sweeps_over_settings_that_exist(example, capsys):
    assert exit_status("train", f"sweep={example}", "--cfg", "all") == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert config["hydra"]["mode"] == "MULTIRUN"
    for key in config["hydra"]["sweeper"]["params"]:
        section, _, name = key.rpartition(".")
        known = config[section] if section else config | config["hydra"]["runtime"]["choices"]
        assert name in known


def test_parallel_jobs_spread_over_the_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")

    def claim(**settings):
        return claimed_gpus(TrainerConfig(**settings), tmp_path)

    with claim() as first:
        with claim(processes=2) as second, claim() as third, claim(device="cuda:1") as pinned:
            seen = [one.get("CUDA_VISIBLE_DEVICES") for one in (first, second, third, pinned)]
            assert seen == ["4", "5,7", "4", None]
        with claim() as later:
            assert later == {"CUDA_VISIBLE_DEVICES": "5"}


@pytest.mark.parametrize(("state", "requeued"), [("CANCELLED+", False), ("RUNNING", True)])
def test_a_cancelled_slurm_job_is_not_requeued(state, requeued, tmp_path, monkeypatch):
    (tmp_path / "sacct").write_text(f"#!/bin/sh\necho {state}\n")
    (tmp_path / "sacct").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(launchers, "launcher_is", lambda name: name == "submitit")
    assert launchers.is_preemption(signal.SIGTERM) == requeued


def test_a_job_is_never_run_as_several_copies(tmp_path, monkeypatch, capsys):
    sweep(
        tmp_path / "a", "hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2", status=2
    )
    assert "run each job 2 times" in capsys.readouterr().err
    for variables in {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}, {"SLURM_PROCID": "1"}:
        with mock.patch.dict(os.environ, variables):
            train(tmp_path / "a", status=2)
        assert "one of several tasks" in capsys.readouterr().err
    assert not (tmp_path / "a").exists()
    with mock.patch.dict(os.environ, SLURM_PROCID="0", SLURM_NTASKS="8"):  # as in a batch script
        train(tmp_path / "a", "trainer.steps=1")
