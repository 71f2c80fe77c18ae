"""Ranks that believe they are on separate machines. scripts/check_nodes.py uses a real network."""

import os
import signal
import threading
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from functools import partial

import pytest

from orthotrain import DataConfig, Trainer, TrainerConfig, UsageError
from orthotrain.runs.history import refuse_different_checkpoints
from orthotrain.system import heartbeat
from orthotrain.system.processes import Died, run_apart
from orthotrain.system.world import World, run_ranks, torchrun_group
from tests.training.runs import assert_same_weights, last_checkpoint, small_config, write_corpus


def become_a_machine():
    """Sets the variables that torchrun gives a rank that is alone on its machine."""
    own = {"RANK": str(World.current().rank), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    os.environ.update(own, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    heartbeat.BEAT_SECONDS = 0.05
    return World.current()


def config(corpus, **changes):
    settings = small_config(steps=2, preflight=False)
    return replace(settings, data=DataConfig(path=str(corpus)), **changes)


def refusal(function):
    with pytest.raises(UsageError) as raised:
        function()
    return str(raised.value)


def train_with_differences(folder, device):
    world = become_a_machine()
    own = world.rank
    Trainer(config(folder / ("a.txt", "copy of a.txt")[own]), folder / "together").fit()
    mistakes = {
        "seed": config(folder / "a.txt", seed=own),
        "corpus": config(folder / ("a.txt", "b.txt")[own]),
        "weights": config(folder / "a.txt", init_from=str(folder / ("alone", "other")[own])),
    }
    found = {name: refusal(Trainer(one, folder / name).fit) for name, one in mistakes.items()}
    resumed = last_checkpoint(folder / "alone"), None
    found["resume"] = refusal(partial(refuse_different_checkpoints, resumed[own], folder, world))
    return world.gather(found)


def test_machines_train_together_only_on_the_same_run(tmp_path):
    for name, lines in {"a.txt": 40, "copy of a.txt": 40, "b.txt": 41}.items():
        write_corpus(tmp_path / name, lines)
    Trainer(config(tmp_path / "a.txt"), tmp_path / "alone").fit()
    Trainer(config(tmp_path / "a.txt", seed=5), tmp_path / "other").fit()

    first, second = run_ranks(partial(train_with_differences, tmp_path), 2)
    assert_same_weights(tmp_path / "together", tmp_path / "alone", atol=2e-5)
    assert first == second
    assert first["seed"].splitlines()[1:-1] == ["  seed is 0 and 1"]
    assert "the corpus's fingerprint is" in first["corpus"]
    assert "the saved weights' checksum is" in first["weights"]
    assert "has step 2, and" in first["resume"]
    assert not any((tmp_path / name / "checkpoints").exists() for name in first)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def fail():
    raise UsageError("Its corpus is missing.")


def wait_for_a_rank_that_goes_wrong(go_wrong, record, device):
    world = become_a_machine()
    heartbeat.GRACE_SECONDS = 0.1
    with (
        suppress(UsageError),
        heartbeat.Heartbeat(world, timeout=2) as beats,
        beats.reporting(lambda error: record.write_text(str(error))),
    ):
        go_wrong() if world.rank else world.barrier()
    threading.Event().wait()  # its connections stay open, as they seem to behind a cut cable


@pytest.mark.parametrize(
    ("go_wrong", "message"),
    [(freeze, "silent for trainer.peer_timeout=2"), (fail, "stopped: Its corpus is missing.")],
)
def test_a_rank_that_waits_for_a_lost_peer_exits_and_says_why(go_wrong, message, tmp_path):
    with pytest.raises(Died, match="Rank 0 exited with 1"):
        run_ranks(partial(wait_for_a_rank_that_goes_wrong, go_wrong, tmp_path / "error"), 2)
    assert message in (tmp_path / "error").read_text()


def join_alone(errors):
    trainer = TrainerConfig(device="cpu")
    trainer.peer_timeout = 0.1
    with errors.open("w") as stream, redirect_stderr(stream), torchrun_group(trainer):
        pass


def test_a_rank_stops_waiting_for_a_machine_that_never_joins(tmp_path):
    place = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    with pytest.raises(Died, match="exited with 1"):
        run_apart({"Rank 0": partial(join_alone, tmp_path / "errors")}, environment=place)
    assert "didn't all join within 0.5 seconds" in (tmp_path / "errors").read_text()
