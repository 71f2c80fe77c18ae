"""Three ranks, which divide few sizes evenly. One group of processes serves every test."""

import copy
import os
import resource
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import orthotrain
from orthotrain import RunFailed, Session, Trainer, open_checkpoint
from orthotrain.system.world import run_ranks
from tests.training.runs import SMALL, exit_status, write_corpus
from tests.training.saboteur import installing

FSDP, BF16 = "trainer.strategy=fsdp", "trainer.precision=bf16"
MUON = "optimizer.name=muon", "model.mlp_width=2"  # the third rank gets no rows of some matrices
SGD = "optimizer.name=torch.optim.SGD", "optimizer.lr=1", "optimizer.schedule=constant"


class Watched(orthotrain.Block):
    """Its `probe` counts in fp32, as a router's weight may. It notes what this process holds."""

    blocks, most_bytes, dtypes = weakref.WeakSet(), 0, None

    def __init__(self, config, *args):
        super().__init__(config, *args)
        self.probe = nn.Parameter(torch.randn(3, config.width) / 9)
        self.register_buffer("spare", torch.ones(1), persistent=False)  # for a copy to meet
        self.blocks.add(self)

    def __setstate__(self, state):
        super().__setstate__(state)
        self.blocks.add(self)

    def forward(self, *args):
        branch, stream = super().forward(*args)
        with torch._C.DisableTorchFunction():  # or looking would count as a use
            held = [getattr(x.down, "_local_tensor", x.down) for x in self.blocks]
            sizes = {x.data_ptr(): x.untyped_storage().nbytes() for x in held}
        Watched.most_bytes = max(Watched.most_bytes, sum(sizes.values()))
        Watched.dtypes = [x.dtype for x in (self.down, self.probe, self.mlp_norm.weight)]
        return branch * self.probe.sum(0).cos().to(branch.dtype), stream


class Anchored(orthotrain.Objective):
    """Holds a copy of the model, as DPO does."""

    def setup(self, model, ops):
        frozen = {id(x): x for x in model.parameters() if not x.requires_grad}
        self.reference = copy.deepcopy(model, frozen)
        script = torch.jit.CompilationUnit("def largest(x: Tensor):\n    return x.max()\n")
        assert script.largest(model.norm.weight).isfinite()

    def loss(self, model, batch, key):
        gap = model(batch.tokens, key=key) - self.reference(batch.tokens)
        return model(batch.tokens, batch.targets, key=key) + gap.square().sum()


WATCHED = f"model.block={__name__}.Watched"


def settings(*overrides):
    return orthotrain.load_config(*SMALL, "trainer.batch_size=3", *overrides)


def tunings(folder):
    start = f"init_from={folder}/base", f"data.path={folder}/text.txt"
    teacher = "objective.name=distill", f"+objective.options.teacher={folder}/base"
    anchored = f"objective.name={__name__}.Anchored"
    return {
        "a teacher": (*teacher, *SGD),
        "a reference that shares a frozen base": (*start, anchored, "adapter.rank=2", *SGD),
    }


def stepped(*overrides, steps=2):
    session = Session(settings(*overrides))
    for _ in range(steps):
        session.step()
    return session


def saved(session, folder):
    checkpoint = open_checkpoint(session.save(folder))
    return checkpoint.weights() | dict(checkpoint.optimizer_state())


def with_muon(folder, strategy):
    session, matrices = stepped(*MUON, f"trainer.strategy={strategy}", steps=1), []
    session.save(folder / "first")

    def count(op, function, args, kwargs):
        matrices.extend(args[0] if op == "muon" else ())
        return function(*args, **kwargs)

    with session.ops.tap.listening(count):
        session.step()
    resumed = stepped(*MUON, f"trainer.strategy={strategy}", f"resume={folder}/first", steps=1)
    counts = session.world.gather(len(matrices))
    return counts, saved(session, folder / "second"), saved(resumed, folder / "again")


def most_held(folder):
    """Through the checks, a preflight, steps and saves. Its objective holds a second model."""
    own = {"RANK": str(dist.get_rank()), "LOCAL_RANK": "0", "WORLD_SIZE": "3"}
    os.environ.update(own, MASTER_ADDR="127.0.0.1")
    Watched.blocks.clear()
    Watched.most_bytes, anchored = 0, f"objective.name={__name__}.Anchored"
    deep = WATCHED, FSDP, anchored, "model.layers=12", "trainer.steps=1", "trainer.eval_tokens=16"
    Trainer(settings(*deep, "ops.rmsnorm=right"), folder).fit()
    return Watched.most_bytes


def everything(folder, device):
    found = {x: with_muon(folder / x, x) for x in ("ddp", "fsdp")}
    for name, overrides in tunings(folder).items():
        session = stepped(*overrides, FSDP)
        (held,) = (x for x in vars(session.objective).values() if isinstance(x, nn.Module))
        found[name] = held.blocks[0].down.to_local().shape, saved(session, folder / name)
    for strategy in "ddp", "fsdp":
        session = stepped(WATCHED, BF16, *SGD, f"trainer.strategy={strategy}", steps=1)
        found[strategy, BF16] = Watched.dtypes, saved(session, folder / f"{strategy}-bf16")

    session.save(folder / f"machine-{dist.get_rank()}")  # no rank sees another's
    session.step()
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE)
    limit((1000 if dist.get_rank() == 1 else -1, -1))
    with pytest.raises(RunFailed, match="can't be written"):
        session.save(folder / "fsdp-bf16")
    limit((-1, -1))
    found["timeout"] = dist.group.WORLD._get_backend(device).options._timeout.total_seconds()
    return found | {"most held": most_held(folder / "deep")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_corpus((folder := tmp_path_factory.mktemp("three")) / "text.txt")
    stepped("trainer.steps=2").save(folder / "base")
    return folder


@pytest.fixture(scope="module")
def in_three(folder, tmp_path_factory):
    site, saboteur = tmp_path_factory.mktemp("site"), "tests.training.saboteur"
    with pytest.MonkeyPatch.context() as patch, installing(saboteur, site, patch):
        return run_ranks(partial(everything, folder), 3, timeout=321)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_muon_takes_each_matrix_once_and_resumes_on_any_ranks(strategy, in_three, folder, tmp_path):
    counts, unbroken, resumed = in_three[strategy]
    assert sum(counts) == 8 > max(counts)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    by_one = stepped(*MUON, f"branch_from={folder}/{strategy}/first", steps=1)
    for name, session in {"alone": stepped(*MUON), "by one": by_one}.items():
        torch.testing.assert_close(saved(session, tmp_path / name), unbroken, rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", tunings(""))
def test_an_objectives_model_is_sharded_too(name, in_three, folder, tmp_path):
    shape, got = in_three[name]
    assert shape == (6, 24)
    torch.testing.assert_close(got, saved(stepped(*tunings(folder)[name]), tmp_path))


def test_only_weights_that_would_be_cast_are_gathered_in_16_bits(in_three):
    (_, wanted), (dtypes, got) = in_three["ddp", BF16], in_three["fsdp", BF16]
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32]
    # The embedding's two gradients are each rounded to bf16, as the head's is in any case.
    change = wanted["embedding"] - Session(settings(WATCHED)).model.embedding.detach()
    rounding = 2 * 2**-8 * float(change.abs().max())
    torch.testing.assert_close(got["embedding"], wanted["embedding"], rtol=0, atol=rounding)
    torch.testing.assert_close(got | {"embedding": 0}, wanted | {"embedding": 0}, rtol=0, atol=1e-7)


def test_no_rank_ever_holds_the_layers_whole(in_three):
    layer = 16 * 24 * 4
    assert layer < in_three["most held"] <= 24 * layer * 6 / 16 + layer


def test_each_rank_has_its_files_and_every_command_opens_them(in_three, folder, tmp_path):
    run = folder / "fsdp/second"
    names = {file.name for file in run.glob("checkpoints/*/*") if file.suffix != ".json"}
    parts = "model", "optimizer"
    assert names == {f"{x}-0000{n}-of-00003.safetensors" for x in parts for n in range(3)}
    assert exit_status("sample", run, "--max-tokens=2") == 0
    assert exit_status("eval", run, "--data", folder / "text.txt") == 0
    assert exit_status("export", run, tmp_path / "out") == 0
    tuned = stepped(f"init_from={run}", f"data.path={folder}/text.txt", MUON[1], steps=0)
    exported = orthotrain.load_model(tmp_path / "out")
    for model in tuned.model, exported:
        torch.testing.assert_close(model.state_dict(), open_checkpoint(run).weights())
    next(run.glob("checkpoints/*/model-00002*")).unlink()
    assert exit_status("sample", run, "--max-tokens=2") == 2


def test_no_save_is_lost_to_a_rank_with_another_disk_or_a_full_one(in_three, folder):
    for run in "machine-0", "fsdp-bf16":
        (checkpoint,) = (folder / run / "checkpoints").iterdir()
        weights = open_checkpoint(checkpoint).weights()
        torch.testing.assert_close(weights, {x: in_three["fsdp", BF16][1][x] for x in weights})


def test_the_collectives_have_the_timeout_that_was_set(in_three):
    assert in_three["timeout"] == 321
