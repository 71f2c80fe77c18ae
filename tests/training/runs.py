"""Starts small runs as a user would, and reads what they leave behind."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from orthotrain import Config, ModelConfig, TrainerConfig, open_checkpoint
from orthotrain.cli import main

ROOT = Path(__file__).parents[2]
SHAPE = {"layers": 2, "heads": 2, "width": 16, "mlp_width": 24, "sequence_length": 16}
PACE = {"steps": 8, "batch_size": 4, "log_every": 1, "eval_tokens": 128, "sample_tokens": 0}
SMALL = [
    *(f"model.{name}={value}" for name, value in SHAPE.items()),
    *(f"trainer.{name}={value}" for name, value in PACE.items()),
    "trainer.device=cpu",
]


def small_config(**trainer):
    trainer = TrainerConfig(**{**PACE, "device": "cpu", **trainer})
    return Config(model=ModelConfig(**SHAPE), trainer=trainer)


def write_corpus(path, lines=40):
    """About 1 kB, so that a few steps are an epoch."""
    path.write_text("".join(f"{n} times {n} makes {n * n}.\n" for n in range(lines)))
    return path


def exit_status(*argv):
    try:
        main([str(argument) for argument in argv])
    except SystemExit as stop:
        return stop.code
    return 0


def train(folder, *overrides, status=0):
    assert exit_status("train", *SMALL, f"hydra.run.dir={folder}", *overrides) == status
    return folder


def resume(folder, *overrides, status=0):
    assert exit_status("train", f"resume={folder}", *overrides) == status


def sweep(folder, *overrides, status=0):
    assert exit_status("train", "-m", *SMALL, f"hydra.sweep.dir={folder}", *overrides) == status


def start_command(*argv, launcher=(), **options):
    """The real command, in a process and a session of its own."""
    return subprocess.Popen(
        [sys.executable, *launcher, "-m", "orthotrain", *map(str, argv)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        env=os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())},
        **options,
    )


def read_until(process, text):
    seen = ""
    for line in process.stdout:
        seen += line
        if text in line:
            return seen
    pytest.fail(f"The command ended without printing {text!r}:\n{seen}")


def wait_until(condition, *, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def result(folder):
    return json.loads((folder / "result.json").read_text())


def curve(folder, tag="train/loss"):
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def losses(folder):
    return [loss for _, loss in curve(folder)]


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def last_checkpoint(folder, kind="step"):
    """A run's newest checkpoint, however the run ended, or the checkpoint that `folder` is."""
    return open_checkpoint(
        max(Path(folder).glob(f"checkpoints/{kind}-*"), default=folder), trust_code=True
    )


def assert_same_weights(folder, other, *, atol=0.0):
    ours, theirs = last_checkpoint(folder), last_checkpoint(other)
    assert ours.step == theirs.step
    torch.testing.assert_close(ours.weights(), theirs.weights(), rtol=0, atol=atol)
