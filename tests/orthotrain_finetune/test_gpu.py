"""Each kind of fine-tune in bf16 under a CUDA graph, against the same run in fp32 on a CPU.

It may be three times as far from that as a run in bf16 on the CPU is.
"""

import copy
import math

import pytest
import torch

import orthotrain
from orthotrain import Session
from tests.data.chats import random_rows, save_chat_tokenizer, write_rows
from tests.huggingface.llamas import save_llama
from tests.huggingface.test_other_families import FAMILIES, save

pytestmark = pytest.mark.gpu


def pairs(count):
    answers = [row["messages"][-1]["content"] for row in random_rows(2 * count)]
    sides = zip(answers[:count], answers[count:], strict=True)
    return [
        {"prompt": f"{n}?", "chosen": a, "rejected": f"no {b}"} for n, (a, b) in enumerate(sides)
    ]


def figures(session):
    steps = [dict(session.step()) for _ in range(4)]
    losses, norms = ([x[tag] for x in steps] for tag in ("train/loss", "train/grad_norm"))
    return {"losses": torch.tensor([*losses, session.validate()]), "norms": torch.tensor(norms)}


def assert_as_on_a_cpu(base, rows, folder, *overrides, captured=True):
    data = f"init_from={base}", f"data.path={write_rows(folder / 'rows.jsonl', rows)}"
    pace = "model.sequence_length=128", "trainer.batch_size=4", "optimizer.lr=1e-3"
    settings = *data, *pace, "trainer.steps=8", *overrides
    exact, rounded = (
        figures(Session(orthotrain.load_config(*settings, "trainer.device=cpu", precision)))
        for precision in ("trainer.precision=fp32", "trainer.precision=bf16")
    )
    config = orthotrain.load_config(*settings, "trainer.device=cuda", "trainer.precision=bf16")
    ours = figures(session := Session(copy.deepcopy(config)))
    for name, expected in exact.items():
        error, yardstick = ((x[name] / expected - 1).norm() for x in (ours, rounded))
        assert error < 3 * yardstick + torch.finfo(torch.bfloat16).eps, (name, ours, exact)
    assert session.run.result.cuda_graphs or not captured

    config.resume = str(session.save(folder / "run"))
    resumed = Session(config)
    for _ in range(4):
        assert resumed.step()["train/loss"] == session.step()["train/loss"]
    weights = resumed.model.state_dict(), session.model.state_dict()
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    return ours


def llama(folder, **settings):
    return save_chat_tokenizer(save_llama(folder, vocab_size=700, dtype=torch.bfloat16, **settings))


@pytest.mark.parametrize("adapter", [[], ["adapter.rank=16"]], ids=["whole", "adapter"])
def test_dpo(tmp_path, adapter):
    base = llama(tmp_path / "base")
    ours = assert_as_on_a_cpu(base, pairs(60), tmp_path, "objective.name=dpo", *adapter)
    assert ours["losses"][0] == pytest.approx(math.log(2))  # the reference rounds as the model does


def test_distillation(tmp_path):
    teacher = llama(tmp_path / "teacher", num_hidden_layers=3)
    distill = "objective.name=distill", f"+objective.options.teacher={teacher}"
    assert_as_on_a_cpu(llama(tmp_path / "base"), random_rows(60), tmp_path, *distill)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_that_the_decoder_cannot_be(family, tmp_path):
    base, more = save(family, tmp_path / "base"), ["adapter.rank=16"] * (family == "gemma3_text")
    assert_as_on_a_cpu(base, random_rows(60), tmp_path, *more, captured=False)
