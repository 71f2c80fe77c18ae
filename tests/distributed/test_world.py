import multiprocessing
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch

from orthotrain import Batch, DropoutKey, ModelConfig, Session, bind, build_model, open_checkpoint
from orthotrain.system.sharding import gathered
from orthotrain.system.world import run_ranks
from orthotrain.training.backprop import Backprop
from tests.training.runs import (
    SHAPE,
    SMALL,
    assert_same_weights,
    curve,
    losses,
    read_until,
    result,
    small_config,
    start_command,
    wait_until,
)
from tests.training.scripted import resume, train

# An odd batch, which no split divides, and a validation in the middle.
SETTINGS = (
    "model.dropout=0.2",
    "trainer.batch_size=5",
    "trainer.eval_every=3",
    "trainer.checkpoint_every=4",
    "optimizer.clip_norm=0.5",
)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"), *SETTINGS)


def assert_same_run(folder, other, tolerance=1e-5):
    for tag in "train/loss", "train/grad_norm", "val/loss":
        assert dict(curve(folder, tag)) == pytest.approx(dict(curve(other, tag)), abs=tolerance)
    assert_same_weights(folder, other, atol=2 * tolerance)


def gradients(splits, device):
    """The first sample has 1 target that counts, and the second has 7."""
    config = ModelConfig(**SHAPE, vocab_size=11, dropout=0.5)
    tokens, targets = torch.randint(11, (2, 5, 16), generator=torch.Generator().manual_seed(0))
    targets[0, 1:] = targets[1, 7:] = -100
    found = {}
    for strategy, micro, recompute, batch in splits:
        ops = bind({"recompute": recompute}, model=config, device=device)
        model = build_model(config, ops)
        backprop = Backprop(model, ops.dtype, micro_batch_size=micro, strategy=strategy)
        weight = 1 / (targets[:batch] != -100).sum()
        loss = backprop(Batch(tokens, targets)[:batch], DropoutKey(3, 9), weight).value
        grads = {name: gathered(p.grad) for name, p in model.named_parameters()}
        found[strategy, micro, recompute, batch] = {"loss": loss, **grads}
    return found


def test_any_split_gives_the_gradients_of_no_split():
    cpu = torch.device("cpu")
    ways = [(None, "off", 5), (1, "on", 5), (2, "selective", 5), (None, "off", 1)]
    splits = [(strategy, *way) for strategy in ("ddp", "fsdp") for way in ways]
    found = run_ranks(partial(gradients, splits), 2) | gradients([(None, 1, "off", 5)], cpu)
    expected = gradients([(None, None, "off", 5), (None, None, "off", 1)], cpu)
    for split, tensors in found.items():
        torch.testing.assert_close(tensors, expected[None, None, "off", split[-1]])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_processes_equal_one_and_resume_either_way(strategy, alone, saboteur, tmp_path):
    split = "trainer.processes=2", f"trainer.strategy={strategy}", "trainer.micro_batch_size=2"
    extras = "trainer.sample_tokens=3", "plugins.tensorboard.histograms=true"
    folder = shutil.copytree(alone, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints/step-00000008")
    resume(folder, *split, *extras, "plugins.saboteur.step=5", status=143)  # to one rank alone
    assert (result(folder)["steps"], result(folder)["processes"]) == (6, 2)
    assert len(list(folder.glob("events.*"))) == 2

    by_one = shutil.copytree(folder, tmp_path / "by one")
    resume(by_one, "trainer.processes=1")
    assert_same_run(by_one, alone)
    resume(folder)
    assert_same_run(folder, alone)
    assert "Sample:" in (folder / "train.log").read_text()


@pytest.mark.parametrize(
    ("kernel", "message"),
    [("raises_in_rank_1", "the kernel's own fault"), ("dies_in_rank_1", "killed by SIGKILL")],
)
def test_a_rank_that_fails_ends_the_job_with_its_error(kernel, message, saboteur, tmp_path, capsys):
    settings = f"ops.rmsnorm={kernel}", "trainer.preflight=false", "trainer.processes=2"
    train(tmp_path, *settings, status=1)
    assert result(tmp_path)["status"] == "failed"
    for report in capsys.readouterr().err, (tmp_path / "train.log").read_text():
        assert "Rank 1" in report
        assert message in report
    assert not multiprocessing.active_children()


def test_a_mistake_that_the_ranks_find_is_still_a_mistake(tmp_path, capsys):
    train(tmp_path, "trainer.processes=2", "data.path=nowhere.txt", status=2)
    assert capsys.readouterr().err.count("nowhere.txt doesn't exist") == 1


def session_members(session):
    members = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, _, its_session, *_ = stat.read_text().rpartition(")")[2].split()
        except OSError:
            continue
        members += [stat.parent.name] * (int(its_session) == session and state != "Z")
    return members


@pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="reads /proc")
def test_ranks_do_not_outlive_a_killed_command(tmp_path):
    settings = "trainer.processes=2", "trainer.steps=100000", f"hydra.run.dir={tmp_path}"
    with start_command("train", *SMALL, *settings) as process:
        try:
            read_until(process, "step 2/")
            assert len(session_members(process.pid)) >= 3
        finally:
            process.send_signal(signal.SIGKILL)
    wait_until(lambda: not session_members(process.pid), seconds=30)


def under_torchrun(processes, *argv, cwd):
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    launcher = "-m", "torch.distributed.run", *meeting, f"--nproc-per-node={processes}"
    with start_command("train", *SMALL, *argv, launcher=launcher, cwd=cwd) as process:
        printed = process.stdout.read()
    assert process.returncode == 0, printed
    return printed


def test_under_torchrun_the_ranks_share_one_folder(alone, tmp_path, monkeypatch):
    if Path("/sys/class/net/lo").exists():
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    printed = under_torchrun(2, *SETTINGS, cwd=tmp_path)
    (folder,) = tmp_path.glob("*/*")
    assert printed.count("step 8/8  loss") == len(list(folder.glob("events.*"))) == 1
    assert result(folder)["processes"] == 2
    assert_same_run(folder, alone)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_nccl_with_one_gpu_is_captured_and_equals_the_cpu(strategy, tmp_path):
    on_gpu = "trainer.device=cuda", "trainer.precision=fp32", f"trainer.strategy={strategy}"
    longer = *SETTINGS, "trainer.steps=20", "trainer.micro_batch_size=3"
    under_torchrun(1, *longer, *on_gpu, "hydra.run.dir=run", cwd=tmp_path)
    assert result(tmp_path / "run")["cuda_graphs"]
    wanted = losses(train(tmp_path / "cpu", *longer))
    assert losses(tmp_path / "run") == pytest.approx(wanted, abs=1e-4)


@pytest.mark.gpu
def test_a_group_that_the_caller_made_with_nccl_alone_serves(tmp_path):
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        session = Session(small_config(device="cuda", strategy="fsdp", cuda_graphs=False))
        session.step()
        assert open_checkpoint(session.save(tmp_path / "run")).step == 1
    finally:
        torch.distributed.destroy_process_group()
