import random
import shlex
from collections import Counter, deque
from functools import partial

import numpy as np
import pytest
import torch

from orthotrain import Callback, Implementation, Trainer, cast_weight
from orthotrain.gates import audit
from tests.audits import kernels
from tests.gates import sound
from tests.gates.support import registry_with
from tests.training.runs import (
    assert_same_weights,
    curve,
    exit_status,
    result,
    resume,
    small_config,
    train,
)

PLAIN = "model._target_=tests.audits.kernels.Plain"
UNGATED = "trainer.preflight=false"


def test_a_kernel_that_turns_wrong_once_the_weights_move_stops_the_run(tmp_path, capsys):
    pace = "trainer.audit_every=4", "trainer.checkpoint_every=2"
    train(tmp_path, "ops.rmsnorm=once_weights_move", UNGATED, *pace, status=1)
    ending = result(tmp_path)
    assert (ending["status"], ending["steps"]) == ("failed", 3)
    for part in (
        "The audit of step 4 failed for ops.rmsnorm=once_weights_move",
        "layer 0 (blocks.0.attention_norm), rmsnorm, forward",
        "passed at step 1",
        str(tmp_path / "checkpoints/step-00000002"),
    ):
        assert part in ending["error"]
    (_, early), (step, late) = curve(tmp_path, "audit/rmsnorm")
    assert early < 1 < late
    assert step == 4

    command = shlex.split(ending["error"].partition("Replay:")[2].splitlines()[0])[1:]
    assert exit_status(*command) == 1
    assert "FAILED  layer 0" in capsys.readouterr().out
    assert exit_status(*command, "--implementation", "sound") == 0
    assert exit_status("replay", tmp_path / "checkpoints/step-00000002/model.safetensors") == 2
    resume(tmp_path, "ops.rmsnorm=sound")


def test_auto_audits_a_third_partys_ops_alone(tmp_path, monkeypatch):
    long = "trainer.steps=501", "trainer.log_every=100", "model.layers=1"
    theirs = train(tmp_path / "theirs", "ops.rmsnorm=sound", UNGATED, *long)
    assert [step for step, _ in curve(theirs, "audit/rmsnorm")] == [1, 500]
    assert "attention 0." not in (theirs / "train.log").read_text()
    assert "audit," not in (train(tmp_path / "ours") / "train.log").read_text()
    monkeypatch.setattr(audit, "_is_untried", lambda device: True)
    assert [step for step, _ in curve(train(tmp_path / "new"), "audit/attention")] == [1]


@pytest.mark.parametrize(
    ("settings", "departure"),
    [
        (["ops.mlp=stale"], "step 2 failed for ops.mlp=stale"),
        (["ops.recompute=reentrant_with_other_inputs"], "backward"),
        (["ops.dropout=own_dropout_redrawn", "trainer.own_masks=true"], "dropout, backward"),
    ],
)
def test_faults_that_need_the_runs_own_state_are_caught(settings, departure, tmp_path):
    train(tmp_path, *settings, UNGATED, "trainer.audit_every=1", status=1)
    assert departure in result(tmp_path)["error"]


@pytest.mark.parametrize(
    "settings",
    [
        ["trainer.micro_batch_size=3", "ops.recompute=on", "trainer.precision=bf16"],
        ["ops.recompute=selective", "trainer.precision=fp16", "model.qk_norm=true"],
        ["ops.recompute=reentrant", "ops.dropout=own_dropout", "trainer.own_masks=true"],
        ["ops.attention=sdpa", "ops.recompute=on", "trainer.own_masks=true", "model.kv_heads=1"],
        [PLAIN, "+model.options.counts=true"],
        ["trainer.compile=true"],
        ["trainer.processes=2"],
        pytest.param(["trainer.processes=2", "trainer.strategy=fsdp"], marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_audits_change_no_bit_of_the_weights(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    for every in 0, 2:
        settings = [*settings, UNGATED, "trainer.steps=4", f"trainer.audit_every={every}"]
        train(tmp_path / str(every), *settings)
    assert_same_weights(tmp_path / "0", tmp_path / "2")
    audited = "audit/softcap" if PLAIN in settings else "audit/attention"
    assert [step for step, _ in curve(tmp_path / "2", audited)] == [1, 2, 4]


def test_a_check_that_runs_out_of_memory_is_neither_a_pass_nor_the_kernels_fault(tmp_path):
    settings = "ops.rmsnorm=out_of_memory_once", "trainer.batch_size=7", "trainer.audit_every=8"
    kernels.OUT_OF_MEMORY.append(True)
    assert "out of memory" in result(train(tmp_path / "gated", *settings, status=2))["error"]
    kernels.OUT_OF_MEMORY.append(True)
    run = train(tmp_path / "audited", *settings, UNGATED)
    assert "step 1 had no memory" in (run / "train.log").read_text()
    assert [step for step, _ in curve(run, "audit/rmsnorm")] == [8]


def test_a_large_models_calls_take_turns():
    turns = audit.CallRotation()
    call = audit.Call(torch.empty(audit.ELEMENTS_PER_OP // 2, device="meta"))
    audits = []
    for _ in range(4):
        audits.append([layer for layer in range(5) if turns.takes({"mlp"}, "mlp", call)])
        turns.advance()
    assert audits == [[0, 1], [2, 3], [4], [0, 1]]


@pytest.mark.parametrize("value", ["-1", "often", "true"])
def test_a_bad_interval_is_refused(value, tmp_path):
    train(tmp_path, f"trainer.audit_every={value}", status=2)


class Clock:
    def __init__(self):
        self.ticks = 0


class Remembers(torch.nn.Module):
    """Keeps state in many ways, all of which reach its logits."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(256, 256, _weight=torch.zeros(256, 256))
        self.calls, self.expanded = torch.zeros(()), torch.zeros(1).expand(3)
        self.history, self.recent, self.counts = [], deque(maxlen=50), Counter()
        self.nested = {"pair": ([0], np.zeros(1), torch.zeros(())), "clock": Clock(), "seen": set()}
        self.generators = random.Random(0), np.random.default_rng(0), np.random.RandomState(0)
        self.scales = self.history  # a second name for one list

    def forward(self, tokens):
        if self.training and torch.is_grad_enabled():
            (number, array, tensor), clock, seen = self.nested.values()
            self.calls += 1
            number[0] += 1
            array += 1
            tensor += 1
            clock.ticks += 1
            seen.add(len(seen))
            self.recent.append(1)
            self.counts["passes"] += 1
            counted = self.calls, number[0], array[0], tensor, clock.ticks, self.counts["passes"]
            sizes = len(seen), len(self.recent), len(self.history)
            draws = [generator.random() for generator in self.generators]
            self.history.append([float(x) for x in (*counted, *sizes, *draws)])
        return self.table(tokens)


def test_checks_and_audits_leave_a_models_own_state_as_the_steps_make_it(tmp_path):
    model, alone = Remembers(), Remembers()
    Trainer(small_config(steps=3, audit_every=1), tmp_path, model=model).fit()
    for _ in range(3):
        alone(torch.zeros(1, 1, dtype=torch.int64))
    assert model.history == alone.history
    assert model.scales is model.history


class Shrinks(Callback):
    def on_update(self, run):
        for weight in run.model.parameters():
            weight.detach().mul_(0.5)


def test_a_callback_that_changes_the_weights_raises_no_false_alarm(tmp_path):
    def mlp(x, gate_up, down):
        """It reads the optimizer's 16-bit copies, as the GPU's kernels do."""
        return sound.mlp(x, cast_weight(gate_up, x.dtype), cast_weight(down, x.dtype))

    config = small_config(steps=4, audit_every=4, log_every=100, precision="bf16", preflight=False)
    config.ops = {"mlp": "mine"}
    registry = registry_with(Implementation("mlp", "mine", mlp))
    Trainer(config, tmp_path, callbacks=[Shrinks()], registry=registry).fit()
    assert [step for step, _ in curve(tmp_path, "audit/mlp")] == [1, 4]
