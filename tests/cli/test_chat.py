"""Tuning on conversations, from the command line: preview, train, sample and export."""

import pytest
import torch
import transformers

from orthotrain import DataConfig, ModelConfig
from orthotrain.data import Batches, load_corpus
from tests.data.chats import random_rows, save_chat_tokenizer, turns, write_rows
from tests.huggingface.llamas import save_llama
from tests.training.runs import assert_same_weights, curve, exit_status, losses, resume, train

HABIT = "the end"
ROWS = random_rows(60, most_words=2)
for row in ROWS:
    for message in row["messages"]:
        message["content"] = HABIT if message["role"] == "assistant" else message["content"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    save_chat_tokenizer(save_llama(folder / "source", eos_token_id=601))
    write_rows(folder / "chat.jsonl", ROWS)
    return folder


def settings(folder):
    return [
        *("experiment=finetune", f"init_from={folder}/source", f"data.path={folder}/chat.jsonl"),
        *("model.sequence_length=160", "trainer.batch_size=3", "trainer.log_every=1"),
        *("trainer.device=cpu", "trainer.sample_tokens=0"),
    ]


def tune(folder, name, *overrides):
    run = folder / name
    assert exit_status("train", *settings(folder), f"hydra.run.dir={run}", *overrides) == 0
    return run


@pytest.fixture(scope="module")
def tuned(folder):
    return tune(
        folder, "tuned", "optimizer.lr=2e-2", "trainer.steps=50", "optimizer.warmup_steps=5"
    )


@pytest.fixture(scope="module")
def short(folder):
    return tune(folder, "short", "trainer.steps=3", "optimizer.warmup_steps=3")


def test_the_first_loss_is_transformers_on_each_conversation_alone(folder, tuned):
    source = folder / "source"
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    corpus = load_corpus(DataConfig(path=folder / "chat.jsonl", tokenizer=str(source)))
    batch = Batches(corpus, ModelConfig(sequence_length=160), 3, 0).train(1)
    drawn = "".join(tokenizer.batch_decode(batch.tokens))
    each = []
    for messages in (row["messages"] for row in ROWS):
        if tokenizer.apply_chat_template(messages, tokenize=False) not in drawn:
            continue
        ids = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"])
        nats = torch.nn.functional.cross_entropy(
            model(ids[None]).logits[0, :-1], ids[1:], reduction="none"
        )
        for number in (n for n, one in enumerate(messages) if one["role"] == "assistant"):
            prompt = tokenizer.apply_chat_template(messages[:number], add_generation_prompt=True)
            first = len(prompt["input_ids"]) - 1
            each += nats[first : first + len(tokenizer.encode(HABIT)) + 1].tolist()
    assert len(each) == (batch.targets != -100).sum() > 0
    assert losses(tuned)[0] == pytest.approx(sum(each) / len(each), abs=1e-4)


def test_the_export_has_the_habit_and_stops_at_the_end_of_its_turn(folder, tuned):
    (_, before), *_, (_, after) = curve(tuned, "val/loss")
    assert after < before / 10
    assert exit_status("export", tuned, folder / "export") == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "export")
    prompt = tokenizer.apply_chat_template(
        turns("77 so it")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**prompt, max_new_tokens=20, do_sample=False)
    assert tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :]) == HABIT + "<|stop|>"


def test_sample_chat_prints_the_answer_alone(tuned, capsys):
    options = "--prompt", "77 so it", "--system", "so it", "--temperature", "0"
    assert exit_status("sample", tuned, "--chat", *options) == 0
    assert capsys.readouterr().out == HABIT + "\n"
    assert exit_status("sample", tuned, *options) == exit_status("sample", tuned, "--chat") == 2


def test_sample_chat_needs_a_template(tmp_path, capsys):
    run = train(tmp_path / "run", "trainer.steps=1")
    assert exit_status("sample", run, "--chat", "--prompt", "Hello") == 2
    assert "needs a chat template" in capsys.readouterr().err


@pytest.mark.parametrize("split", ["trainer.micro_batch_size=1", "trainer.processes=2"])
def test_the_loss_is_the_mean_over_counted_tokens_however_they_are_split(folder, short, split):
    run = tune(folder, split[8:13], "trainer.steps=3", "optimizer.warmup_steps=3", split)
    for tag in "train/loss", "train/grad_norm", "val/loss":
        ours, whole = ([value for _, value in curve(one, tag)] for one in (run, short))
        assert ours == pytest.approx(whole, rel=1e-5)


def test_a_resumed_run_is_the_unbroken_one(folder, short):
    run = tune(folder, "resumed", "trainer.steps=2", "optimizer.warmup_steps=3")
    resume(run, "trainer.steps=3", f"data.cache_dir={folder}/another-cache")
    assert_same_weights(run, short)


def test_preview_marks_the_counted_tokens(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    path = write_rows(
        folder / "two.jsonl", [turns("Hi", "One\x1b", "And?", "Two"), turns("a", "b")]
    )
    assert exit_status("preview", *settings(folder), f"data.path={path}", "preview.samples=1") == 0
    shown = capsys.readouterr().out
    assert (
        "<|start|>user\nHi<|stop|>\n<|start|>assistant\n[[One\ufffd<|stop|>]]\n"
        "<|start|>user\nAnd?<|stop|>\n<|start|>assistant\n[[Two<|stop|>]]\n\n--- Padding"
    ) in shown
    assert shown.count("=== Sample") == 1
    assert (
        exit_status("preview", *settings(folder), f"data.path={path}", "preview.held_out=true") == 0
    )
    assert "[[b<|stop|>]]" in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == []
