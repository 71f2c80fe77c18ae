"""Loops of a user's own in two processes. One pair of processes serves every test."""

from functools import partial

import pytest
import torch

from orthotrain import Session, UsageError, open_checkpoint
from orthotrain.system.world import run_ranks
from tests.training import seams
from tests.training.runs import small_config

SGD = {"optimizer.name": "torch.optim.SGD", "optimizer.lr": 0.1}
REACHING = {
    "model._target_": seams.Reaching,
    "model.block": "tests.model.blocks.Pulled",
    "optimizer.clip_norm": 0.1,
    "trainer.log_layers": True,
    "trainer.micro_batch_size": 1,
}
SOUND = {
    "scalars and outside uses": REACHING,
    "the same under another optimizer": REACHING | SGD,
    "a callback's whole norms": {"trainer.callbacks": [seams.Normalising], **SGD},
    "a tensor that only the step brings": {"objective.name": seams.GivenWeights},
}
UNSOUND = {
    "returns a mean loss": {"objective.name": seams.GivenMean},
    "the same names": {"model._target_": seams.ReportingSometimes, "trainer.strategy": "ddp"},
}


def trained(settings, folder):
    config = small_config(strategy="fsdp")
    for key, value in settings.items():
        section, name = key.split(".")
        setattr(getattr(config, section), name, value)
    session, further = Session(config), {}
    if "objective.name" in settings:
        further["weights"] = torch.linspace(0, 2, 64).view(4, 16)
        session.model.blocks[1].down.data.mul_(2)  # before it is sharded, at the first step
    metrics = [dict(session.step(session.batch(n).replace(**further))) for n in (1, 2, 3)]
    return metrics, open_checkpoint(session.save(folder)).weights()


def refusal(function, *arguments):
    try:
        function(*arguments)
    except UsageError as error:
        return str(error)
    return ""


def step_on_own_batch():
    session = Session(small_config())
    session.step(session.batch(1 + torch.distributed.get_rank()))


def everything(folder, device):
    found = {name: trained(settings, folder / name) for name, settings in SOUND.items()}
    found |= {said: refusal(trained, settings, folder / said) for said, settings in UNSOUND.items()}
    return found | {"same whole batch": refusal(step_on_own_batch)}


@pytest.fixture(scope="module")
def in_two(tmp_path_factory):
    return run_ranks(partial(everything, tmp_path_factory.mktemp("two")), 2)


@pytest.mark.parametrize("name", SOUND)
def test_fsdp_trains_as_one_process_does(name, in_two, tmp_path):
    torch.testing.assert_close(in_two[name], trained(SOUND[name], tmp_path), rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("said", [*UNSOUND, "same whole batch"])
def test_a_mistake_is_refused(said, in_two):
    assert said in in_two[said]
