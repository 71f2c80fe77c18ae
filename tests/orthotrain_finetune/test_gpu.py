"""Each kind of fine-tune in bf16 on a GPU, against fp32 on a CPU.

It may be three times as far from that as bf16 on the CPU is.
"""

import copy
import math

import pytest
import torch
import transformers

import orthotrain
from orthotrain import Session
from tests.data.chats import random_rows, save_chat_tokenizer, write_rows
from tests.huggingface.llamas import save_llama
from tests.huggingface.test_other_families import FAMILIES, one_conversation_at_a_time, save

pytestmark = pytest.mark.gpu


def tuning(base, rows, *overrides, device="cuda", precision="bf16"):
    data = f"init_from={base}", f"data.path={write_rows(base.with_name('rows.jsonl'), rows)}"
    pace = "model.sequence_length=128", "trainer.batch_size=4", "optimizer.lr=1e-3"
    where = f"trainer.device={device}", f"trainer.precision={precision}"
    return orthotrain.load_config(*data, *pace, *where, "trainer.steps=8", *overrides)


def four_steps(session):
    """The loss and the gradient's norm of each."""
    steps = [dict(session.step()) for _ in range(4)]
    return torch.tensor([[x["train/loss"], x["train/grad_norm"]] for x in steps])


def assert_near(ours, exact, rounded):
    error, yardstick = ((x / exact - 1).norm(dim=0) for x in (ours, rounded))
    assert (error < 3 * yardstick + torch.finfo(torch.bfloat16).eps).all(), (ours, exact, rounded)


def assert_resumes_exactly(session, config, folder):
    """The resumed run warms up on steps that the first one replays."""
    config.resume = str(session.save(folder / "run"))
    resumed = Session(config)
    assert torch.equal(four_steps(resumed), four_steps(session))
    weights = resumed.model.state_dict(), session.model.state_dict()
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def assert_as_on_a_cpu(base, rows, *overrides):
    on_a_cpu = (tuning(base, rows, *overrides, device="cpu", precision=x) for x in ("fp32", "bf16"))
    session = Session(copy.deepcopy(config := tuning(base, rows, *overrides)))
    assert_near(ours := four_steps(session), *(four_steps(Session(x)) for x in on_a_cpu))
    assert session.run.result.cuda_graphs
    assert_resumes_exactly(session, config, base.parent)
    return ours


def llama(folder, **settings):
    return save_chat_tokenizer(save_llama(folder, vocab_size=700, dtype=torch.bfloat16, **settings))


@pytest.mark.parametrize("adapter", [[], ["adapter.rank=16"]], ids=["whole", "adapter"])
def test_dpo(tmp_path, adapter):
    answers = [row["messages"][-1]["content"] for row in random_rows(120)]
    sides = enumerate(zip(answers[:60], answers[60:], strict=True))
    pairs = [{"prompt": f"{n}?", "chosen": a, "rejected": f"no {b}"} for n, (a, b) in sides]
    ours = assert_as_on_a_cpu(llama(tmp_path / "base"), pairs, "objective.name=dpo", *adapter)
    assert ours[0, 0] == pytest.approx(math.log(2))  # the reference rounds as the model does


def test_distillation(tmp_path):
    teacher = llama(tmp_path / "teacher", num_hidden_layers=3)
    distill = "objective.name=distill", f"+objective.options.teacher={teacher}"
    assert_as_on_a_cpu(llama(tmp_path / "base"), random_rows(60), *distill)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_that_the_decoder_cannot_be(family, tmp_path):
    config = tuning(base := save(family, tmp_path / "base"), random_rows(60))
    session = Session(copy.deepcopy(config))

    def first_step(*, in_bf16):
        model = transformers.AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
        with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16, cache_enabled=False):
            loss = one_conversation_at_a_time(model, session.batch(1))
        loss.backward()
        norm = torch.cat([x.grad.flatten() for x in model.parameters()]).norm()
        return torch.tensor([[loss.item(), norm.item()]])

    assert_near(four_steps(session)[:1], first_step(in_bf16=False), first_step(in_bf16=True))
    assert session.model.packs == (family != "qwen3_5_text"), session.model.left_out
    assert_resumes_exactly(session, config, tmp_path)
