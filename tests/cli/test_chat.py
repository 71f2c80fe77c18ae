"""Tuning on conversations, from the command line: preview, train, sample and export."""

import json
import runpy
from unittest import mock

import pytest
import transformers

from tests.data.chats import TEMPLATES, random_rows, save_chat_tokenizer, turns, write_rows
from tests.huggingface import commands
from tests.huggingface.llamas import save_llama
from tests.training.runs import ROOT, SMALL, assert_same_weights, curve, exit_status, resume, train

EXAMPLE = runpy.run_path(str(ROOT / "examples/tune_chat.py"))
# A tiny model with random weights knows no words but those of the conversations.
QUESTIONS = ["What is the capital of Peru?", "Give me the opposite of hot."]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    shape = {"hidden_size": 64, "intermediate_size": 128}
    save_chat_tokenizer(save_llama(folder / "source", eos_token_id=601, **shape))
    write_rows(folder / "chat.jsonl", random_rows(60, most_words=2))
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
def example(folder):
    """The example's run and its checks, with a tiny random model for the real one."""
    overrides = [f"init_from={folder}/source", "optimizer.lr=1e-2", "trainer.steps=200"]
    checks = EXAMPLE["main"](folder / "example", [*overrides, "trainer.device=cpu"], QUESTIONS)
    return folder / "example/run", checks


@pytest.fixture(scope="module")
def short(folder):
    return tune(folder, "short", "trainer.steps=3", "optimizer.warmup_steps=3")


def test_the_example_teaches_a_habit_with_transformers_own_loss(example):
    _, checks = example
    assert len(checks) == 4
    assert [claim for claim, holds in checks.items() if not holds] == []


def test_sample_chat_prints_the_answer_that_transformers_gives(example, capsys):
    run, question = example[0], QUESTIONS[0]
    theirs = EXAMPLE["answers"](
        *EXAMPLE["load_with_transformers"](run.parent / "export"), QUESTIONS
    )[0]
    assert exit_status("sample", run, "--chat", "--prompt", question, "--temperature", "0") == 0
    assert capsys.readouterr().out == theirs.removesuffix("<|stop|>") + "\n"
    assert exit_status("sample", run, "--system", "a") == exit_status("sample", run, "--chat") == 2


def test_sample_chat_gives_the_model_the_templates_own_prompt(folder, short, monkeypatch):
    monkeypatch.setattr("orthotrain.generate", generate := mock.Mock(return_value=[]))
    assert exit_status("sample", short, "--chat", "--system", "Be kind", "--prompt", "Hi") == 0
    theirs = transformers.AutoTokenizer.from_pretrained(folder / "source").apply_chat_template(
        turns("Hi", system="Be kind")["messages"], add_generation_prompt=True
    )
    assert generate.call_args.args[1] == theirs["input_ids"]


def test_eval_scores_the_assistants_tokens_as_transformers_does(folder, capsys):
    rows = random_rows(5)
    path = write_rows(folder / "five.jsonl", rows)
    assert exit_status("eval", folder / "source", "--data", path, "--json", "--device", "cpu") == 0
    source = EXAMPLE["load_with_transformers"](folder / "source")
    theirs = EXAMPLE["their_loss"](*source, [row["messages"] for row in rows])
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(theirs, abs=1e-5)


@pytest.mark.parametrize("start", ["base", "bare_base", "scratch"])
def test_a_tuned_model_and_its_export_stop_at_the_end_of_the_turn(tmp_path, capsys, start):
    template = TEMPLATES["chatml"].replace("<|stop|>", "<|pause|>")  # no stop token of the source
    source = save_chat_tokenizer(save_llama(tmp_path / "source", eos_token_id=0), template)
    if start == "bare_base":
        (source / "generation_config.json").unlink()
    path = write_rows(tmp_path / "a.jsonl", [turns("Hi", "the type")] * 10)
    own = f"data.tokenizer={source}" if start == "scratch" else f"init_from={source}"
    quick = "model.sequence_length=64", "trainer.steps=60", "optimizer.lr=2e-2"
    run, small = tmp_path / "run", ["trainer.batch_size=2", "trainer.device=cpu"]
    overrides = own, f"data.path={path}", f"hydra.run.dir={run}", "optimizer.warmup_steps=5"
    assert exit_status("train", *(SMALL if start == "scratch" else small), *quick, *overrides) == 0
    assert exit_status("export", run, tmp_path / "out") == 0
    exported = EXAMPLE["load_with_transformers"](tmp_path / "out")
    assert EXAMPLE["answers"](*exported, ["Hi"]) == ["the type<|pause|>"]
    assert exported[0].generation_config.eos_token_id == [601 if start == "scratch" else 0, 602]
    asked = exported[1].apply_chat_template(
        turns("Hi")["messages"], add_generation_prompt=True, tokenize=False
    )
    for prompt, shown in (["--chat", "--prompt=Hi"], ""), ([f"--prompt={asked}"], asked):
        capsys.readouterr()
        assert exit_status("sample", run, *prompt, "--temperature=0") == 0
        assert capsys.readouterr().out == shown + "the type\n"


def test_the_turn_s_end_is_a_stop_token_by_what_was_learned_and_not_by_the_masks(tmp_path):
    template = TEMPLATES["chatml"].replace("<|stop|>", "<|pause|>")
    source = save_chat_tokenizer(save_llama(tmp_path / "source", eos_token_id=0), template)
    chats = write_rows(tmp_path / "a.jsonl", [turns("Hi", "the type")] * 10)
    text = write_rows(tmp_path / "b.jsonl", [{"text": "the type of an"}] * 100)

    def stops(name, start, path, *overrides):
        settings = f"init_from={start}", f"data.path={path}", "model.sequence_length=64"
        run = commands.train(tmp_path / name, *settings, *overrides)
        out = tmp_path / f"{name} exported"
        assert exit_status("export", run, out) == 0
        return transformers.GenerationConfig.from_pretrained(out).eos_token_id

    assert stops("chat", source, chats) == stops("then text", tmp_path / "chat", text) == [0, 602]
    assert stops("masked", source, text, "data.document_masks=true") == 0


def test_under_bytes_a_completion_stops_however_many_lines_it_has(tmp_path, capsys):
    def sampled(name, row, *overrides, limit="--max-tokens=12"):
        path = write_rows(tmp_path / f"{name}.jsonl", [row] * 20)
        quick = "trainer.steps=80", "optimizer.lr=2e-2", "optimizer.warmup_steps=5"
        run = commands.train(tmp_path / name, *SMALL, *quick, f"data.path={path}", *overrides)
        capsys.readouterr()
        assert exit_status("sample", run, "--prompt=a=", "--temperature=0", limit) == 0
        return capsys.readouterr().out

    assert sampled("one", {"prompt": "a=", "completion": "b"}) == "a=b\n"
    assert sampled("two", {"prompt": "a=", "completion": "b\ncd"}) == "a=b\ncd\n"
    tuned = f"init_from={tmp_path / 'one'}"
    assert sampled("text", {"text": "a=b\ncd"}, tuned, limit="--max-tokens=4") == "a=b\ncd\n"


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


@pytest.mark.parametrize("command", ["tune", "bench"])
def test_steps_are_timed_on_conversations_with_the_sources_tokenizer(folder, command):
    own = ["tune.seconds=0", "ops.attention=composed", "ops.recompute=off"]
    if command == "bench":
        own = ["bench.suite=step", "bench.seconds=0", "bench.peers=[]"]
    source = f"init_from={folder}/source", f"data.path={folder}/chat.jsonl"
    small = "model.sequence_length=160", "trainer.batch_size=1", "trainer.device=cpu"
    assert exit_status(command, *source, *small, *own, f"hydra.run.dir={folder / command}") == 0
    record = json.loads((folder / command / f"{command}.json").read_text())
    assert record["candidates" if command == "tune" else "results"][0]["step_ms"] > 0
