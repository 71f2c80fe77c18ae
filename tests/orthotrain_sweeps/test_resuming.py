"""Jobs are known by their settings, whichever sweeper lists them."""

import json
import os
import shutil
import signal
import sys
from operator import call

import pytest
import yaml

import orthotrain
from orthotrain.system.processes import Died
from tests.data.chats import save_chat_tokenizer
from tests.release.observing import RECORDED
from tests.training.runs import (
    ROOT,
    SMALL,
    assert_same_weights,
    checkpoints,
    exit_status,
    result,
    start_command,
    sweep,
    train,
    write_corpus,
)

# These are quick to start.
PLAIN = "model.dropout=0", "ops.attention=composed", "model.layers=1", "plugins.sweeps.jobs=1"


@pytest.fixture(autouse=True)
def _jobs_in_this_process(monkeypatch):
    """It saves two seconds a job. test_sweeps.py has them in processes of their own."""
    monkeypatch.setattr(
        "orthotrain_sweeps.jobs.run_apart", lambda jobs, **_: [*map(call, jobs.values())]
    )


def listed(folder, *keys):
    runs = {path.parent.name: path.parent for path in folder.glob("*/result.json")}
    return {
        name: [orthotrain.read_run(x).settings[key] for key in keys] for name, x in runs.items()
    }


def logs(folder):
    return {path.parent.name: path.read_text() for path in folder.glob("*/train.log")}


def test_only_new_settings_run_and_each_gets_a_folder_of_its_own(tmp_path, capsys):
    sweep(tmp_path, *PLAIN, "trainer.steps=2,3", "seed=1")
    before = logs(tmp_path)
    # A switch that isn't swept may change, and the lists may be in any order.
    again = *PLAIN, "resume=auto", "trainer.log_every=2"
    sweep(tmp_path, *again, "trainer.steps=4,3,2", "seed=1")
    sweep(tmp_path, *again, "trainer.steps=3", "seed=0,1", "hydra.sweeper.max_batch_size=1")
    assert "2 of 2 jobs finished" in capsys.readouterr().out
    sweep(tmp_path, *again, "trainer.steps=2", "seed=1", "ops.recompute=on,auto")
    assert listed(tmp_path, "trainer.steps", "seed", "ops.recompute") == {
        "0": [2, 1, "auto"],
        "1": [3, 1, "auto"],
        "2": [4, 1, "auto"],
        "3": [3, 0, "auto"],
        "4": [2, 1, "on"],
    }
    assert before.items() <= logs(tmp_path).items()


def test_a_folder_name_that_two_jobs_would_share_is_refused(tmp_path, capsys):
    named = *PLAIN, "resume=auto", "hydra.sweep.subdir=seed-${seed}"
    sweep(tmp_path, *named, "trainer.steps=2")
    sweep(tmp_path, *named, "trainer.steps=3", status=2)
    assert "seed-0 belongs to another job" in capsys.readouterr().err
    assert result(tmp_path / "seed-0")["steps"] == 2


@pytest.mark.parametrize("written", [["job.json"], ["job.json", "config.json"]])
def test_a_job_that_was_killed_as_it_started_keeps_its_folder(written, tmp_path):
    named = *PLAIN, "resume=auto", "hydra.sweep.subdir=seed-${seed}", "trainer.steps=2"
    sweep(tmp_path / "whole", *named)
    (killed := tmp_path / "killed/seed-0").mkdir(parents=True)
    for name in written:
        shutil.copy(tmp_path / "whole/seed-0" / name, killed)
    sweep(killed.parent, *named)
    assert_same_weights(killed, tmp_path / "whole/seed-0")


def test_a_sweep_of_the_last_release_resumes_and_reports(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RECORDED / "0.2.0/data", "data")
    for job, name in enumerate(["muon", "stock"]):
        shutil.copytree(RECORDED / "0.2.0" / name, f"sweep/{job}")
    model = "layers=1", "heads=1", "width=4", "mlp_width=4", "sequence_length=32"
    trainer = "steps=8", "batch_size=4", "eval_every=3", "eval_tokens=256", "log_every=1"
    settings = [*(f"model.{x}" for x in model), *(f"trainer.{x}" for x in trainer)]
    settings += ["trainer.sample_tokens=0", "trainer.device=cpu", "data.path=data/squares.txt"]
    settings += ["optimizer.name=torch.optim.NAdam", "optimizer.lr=0.05", "seed=1,0"]
    assert exit_status("train", "-m", *settings, "resume=auto", "hydra.sweep.dir=sweep") == 0
    assert listed(tmp_path / "sweep", "seed") == {"0": [0], "1": [0], "2": [1]}
    assert "Resuming from step" in logs(tmp_path / "sweep")["1"]
    capsys.readouterr()
    assert exit_status("report", "sweep", "--compare", "--json") == 0
    groups = json.loads(capsys.readouterr().out)
    assert [group["runs"] for group in groups] == [[], ["1", "2"]]
    assert groups[0]["left_out"] == {"0": "interrupted"}


def test_one_run_cannot_be_several_jobs_but_can_have_several_branches(tmp_path, capsys):
    run, folder = train(tmp_path / "run", *PLAIN), tmp_path / "sweep"
    for jobs in [f"resume={run}", "trainer.steps=9,10"], [f"resume={run},{run}/"]:
        sweep(folder, *jobs, status=2)
        assert f"branch_from={run}" in capsys.readouterr().err
    assert (result(run)["steps"], folder.exists()) == (8, False)
    branches = "train", "-m", f"branch_from={run}", f"hydra.sweep.dir={folder}"
    assert exit_status(*branches, "trainer.steps=9") == 0
    assert exit_status(*branches, "trainer.steps=10,9", "resume=auto") == 0
    assert listed(folder, "trainer.steps", "model.layers") == {"0": [9, 1], "1": [10, 1]}


@pytest.mark.parametrize("is_stored", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_optuna_search_goes_on_to_its_number_of_trials(is_stored, tmp_path):
    search = [*PLAIN, "hydra/sweeper=optuna", "optimizer.lr=interval(0.001,0.1)"]
    if is_stored:
        search += [f"hydra.sweeper.storage=sqlite:///{tmp_path}/s.db", "hydra.sweeper.study_name=s"]
    sweep(tmp_path, *search, "hydra.sweeper.n_trials=2")
    before = logs(tmp_path)
    sweep(tmp_path, *search, "hydra.sweeper.n_trials=3", "resume=auto")
    assert len({lr for (lr,) in listed(tmp_path, "optimizer.lr").values()}) == 3
    assert len(logs(tmp_path)) == 3
    assert before.items() <= logs(tmp_path).items()
    found = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert found["best_value"] == min(result(tmp_path / job)["val_loss"] for job in "012")


def test_halving_prunes_the_worse_and_survivors_end_as_if_unbroken(tmp_path, capsys):
    folder, settings = tmp_path / "sweep", (*PLAIN, "trainer.steps=12", "model.dropout=0.1")
    halving = *settings, "hydra/sweeper=halving", "hydra.sweeper.factor=2", "plugins.sweeps.jobs=3"
    sweep(folder, *halving, "optimizer.lr=1e-5,1e-2,1e-3")
    assert "1 of 3 jobs finished, 2 pruned" in capsys.readouterr().out
    ends = [(result(folder / job)["status"], result(folder / job)["steps"]) for job in "012"]
    assert ends == [("pruned", 3), ("finished", 12), ("pruned", 6)]
    alone = train(tmp_path / "alone", *settings, "optimizer.lr=1e-2")
    assert_same_weights(folder / "1", alone)
    assert checkpoints(folder / "1") == checkpoints(alone)
    for key in "val_loss", "best_val_loss", "flops":
        assert result(folder / "1")[key] == result(alone)[key]
    with pytest.raises(orthotrain.UsageError, match="is pruned"):
        orthotrain.load_model(folder / "0")

    before = logs(folder)
    sweep(folder, *halving, "optimizer.lr=1e-5,1e-2,1e-3", status=2)
    sweep(folder, *halving, "optimizer.lr=1e-6,1e-5,1e-2,1e-3", "resume=auto")
    assert "1 of 4 jobs finished, 3 pruned" in capsys.readouterr().out
    assert before.items() < logs(folder).items()


KILLED = Died("The job", -signal.SIGKILL)
BRIEF = "trainer.steps=2", "trainer.preflight=false", "trainer.sample_tokens=0"
RACE = "hydra/sweeper=halving", "hydra.sweeper.rungs=1", *BRIEF


@pytest.mark.parametrize(
    ("mishaps", "statuses", "remark"),
    [
        ([KILLED], ["finished", "pruned"], ""),
        ([orthotrain.Interrupted("", signal.SIGTERM)], [None, "paused"], "has stopped at rung 1"),
        ([KILLED, KILLED], ["failed", "finished"], "one of those might have won"),
    ],
)
def test_halving_never_silently_loses_its_winner(
    mishaps, statuses, remark, tmp_path, monkeypatch, capsys
):
    def run_apart(jobs, **_):
        (job,) = jobs.values()
        if left and job.args[1].name == "0":
            raise left.pop()
        return [job()]

    def ends():
        return [getattr(orthotrain.read_run(tmp_path / job), "status", None) for job in "01"]

    left, folder = list(mishaps), tmp_path / ".." / tmp_path.name
    race = *PLAIN, *RACE, "optimizer.lr=1e-2,1e-5"
    monkeypatch.setattr("orthotrain_sweeps.jobs.run_apart", run_apart)
    sweep(folder, *race, status=int(bool(remark)))
    printed = "".join(capsys.readouterr())
    assert ends() == statuses
    assert "of 2 jobs finished" in printed
    if remark:
        assert remark in printed
        sweep(folder, *race, "resume=auto")
        assert ends() == ["finished", "finished" if "finished" in statuses else "pruned"]


def test_halving_ranks_models_with_other_tokenizers_in_bytes(tmp_path):
    corpus, words = write_corpus(tmp_path / "a.txt"), save_chat_tokenizer(tmp_path / "words")
    sources = [
        train(
            tmp_path / name,
            *PLAIN[:-1],
            *BRIEF,
            f"data.path={corpus}",
            f"data.tokenizer={tokenizer}",
        )
        for name, tokenizer in [("a", "bytes"), ("b", words)]
    ]
    race = *RACE, PLAIN[-1], f"data.path={corpus}", f"init_from={sources[0]},{sources[1]}"
    assert exit_status("train", "-m", *race, f"hydra.sweep.dir={tmp_path}/sweep") == 0
    of_bytes, of_words = (result(tmp_path / "sweep" / job) for job in "01")
    assert of_bytes["val_loss"] < of_words["val_loss"]
    assert of_bytes["val_bits_per_byte"] > of_words["val_bits_per_byte"]
    assert (of_bytes["status"], of_words["status"]) == ("pruned", "finished")


def test_halving_refuses_to_rank_losses_on_different_data(tmp_path, capsys):
    sweep(tmp_path, *RACE, "data.path=a.txt,b.txt", status=2)
    assert "would validate on different data" in capsys.readouterr().err


@pytest.fixture
def tune(tmp_path):
    """Sweeps a fine-tune in tmp_path/sweep. Its length and its validation are left to the run."""
    corpus = f"data.path={write_corpus(tmp_path / 'a.txt')}"
    base = train(tmp_path / "base", *PLAIN[:-1], *BRIEF, corpus)
    settings = f"init_from={base}", corpus, *PLAIN[1::2], *BRIEF[1:], "trainer.device=cpu"
    command = "train", "-m", *settings, f"hydra.sweep.dir={tmp_path}/sweep", "resume=auto"
    return lambda *more: exit_status(*command, *more)


def test_halving_takes_its_rungs_from_the_length_of_a_fine_tune(tune, tmp_path):
    race = *RACE[:2], "hydra.sweeper.factor=10", "optimizer.lr=1e-2,1e-6"
    assert tune(*race) == 0
    ends = [result(tmp_path / "sweep" / job) for job in "01"]
    assert [(x["status"], x["steps"]) for x in ends] == [("finished", 200), ("pruned", 20)]

    shutil.rmtree(tmp_path / "base")  # a run that has a checkpoint no longer needs it
    assert tune(*race) == 0
    assert [result(tmp_path / "sweep" / job) for job in "01"] == ends


def test_halving_knows_how_much_a_fine_tune_validates_on(tune, tmp_path, capsys):
    assert tune(*RACE, f"init_from={tmp_path}/base,null") == 2
    assert "would validate on different data" in capsys.readouterr().err
    assert tune(*RACE, f"init_from={tmp_path}/base,{tmp_path}/gone") == 1
    assert "one of those might have won" in capsys.readouterr().err
    assert [result(tmp_path / "sweep" / job)["status"] for job in "01"] == ["finished", "failed"]


def test_a_fine_tune_of_150_steps_is_not_one_of_the_default_length(tune, tmp_path):
    for length in ["trainer.steps=150"], [], ["trainer.steps=150"]:
        assert tune("trainer.pause_at=1", *length) == 0
    assert listed(tmp_path / "sweep", "trainer.steps") == {"0": [150], "1": [200]}


def test_a_seed_that_failed_before_it_took_its_defaults_stays_in_its_group(tune, tmp_path, capsys):
    assert tune(BRIEF[0], "seed=0") == 0
    (tmp_path / "base/checkpoints").rename(tmp_path / "away")
    assert tune(BRIEF[0], "seed=0,1") == 1
    capsys.readouterr()
    assert exit_status("report", tmp_path / "sweep", "--compare", "--json") == 0
    groups = json.loads(capsys.readouterr().out)
    assert [(x["runs"], x["left_out"]) for x in groups] == [(["0"], {"1": "failed"})]


def test_a_report_calls_groups_by_what_was_swept(tmp_path, capsys):
    def groups():
        capsys.readouterr()
        assert exit_status("report", tmp_path, "--compare", "--json") == 0
        return json.loads(capsys.readouterr().out)

    settings = *PLAIN, *BRIEF, "model.window=null"
    sweep(tmp_path, *settings, "experiment=default,modern")
    sweep(tmp_path, *settings, "experiment=modern,default", status=2)  # and must relabel nothing
    assert [x["label"] for x in groups()] == [{"experiment": "default"}, {"experiment": "modern"}]
    assert [x["settings"]["optimizer.name"] for x in groups()] == ["adamw", "muon"]
    assert exit_status("report", tmp_path, "--compare") == 0
    assert capsys.readouterr().out.split()[:2] == ["experiment", "runs"]

    # As if the recipe had been edited between two sweeps.
    shutil.copy(tmp_path / "0/job.json", tmp_path / "1")
    assert all(x["label"] == x["settings"] for x in groups())


@pytest.mark.slow
def test_halving_keeps_or_prunes_a_settings_seeds_together(tmp_path):
    halving = "hydra/sweeper=halving", "hydra.sweeper.rungs=1", "seed=0,1"
    sweep(tmp_path, *PLAIN, *halving, "optimizer.lr=1e-5,1e-2")
    statuses = [result(tmp_path / job)["status"] for job in "0123"]
    assert statuses == ["pruned", "finished", "pruned", "finished"]


# It runs the job again for as long as the job asks to be requeued.
SBATCH = """#!/bin/sh
cd "$(dirname "$0")"
touch requeued
(
  while rm requeued; do
    sed 's/^srun .* \\([^ ]*python[^ ]* -u -m\\)/export JOB=$$; exec \\1/' "$1" | SLURM_JOB_ID=7 sh
  done
) > log 2>&1 &
echo "Submitted batch job 7"
"""


class TimeLimit(orthotrain.Listener):
    def on_step(self, run, metrics):
        if run.step == 2:
            os.kill(int(os.environ["JOB"]), signal.SIGUSR2)
            signal.pause()  # until the job has passed the warning on


def test_a_slurm_job_is_requeued_until_it_is_done(tmp_path, monkeypatch):
    commands = {"sbatch": SBATCH, "scontrol": f"#!/bin/sh\ntouch {tmp_path}/requeued\n"}
    for name, text in (commands | {"srun": "#!/bin/sh\n", "sacct": "#!/bin/sh\n"}).items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.path.dirname(sys.executable)}:/usr/bin:/bin")  # noqa: PTH120
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    # With so short a limit, submitit takes any warning for the limit's, and not for a preemption.
    slurm = "hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=5"
    settings = *SMALL, *PLAIN[:-1], f"trainer.listeners=[{__name__}.TimeLimit]"
    with start_command(
        "train", "-m", *slurm, *settings, f"hydra.sweep.dir={tmp_path}/s"
    ) as process:
        try:
            printed, _ = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 0, printed + (tmp_path / "log").read_text()
    assert result(tmp_path / "s/0")["status"] == "finished"
    assert "Resuming from step" in (tmp_path / "s/0/train.log").read_text()
