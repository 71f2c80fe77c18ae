import json
import math

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from orthotrain import (
    DataConfig,
    TrainedModel,
    TrainerConfig,
    UsageError,
    load_model,
    load_tokenizer,
)
from tests.data.chats import save_chat_tokenizer, turns, write_rows
from tests.data.families import AWKWARD, PROSE, save_tokenizer, save_with_fallback_bytes
from tests.data.test_text import save_letters
from tests.huggingface.llamas import TOKENS, save_llama, their_logits
from tests.training.runs import checkpoints, curve, exit_status, result, resume, train, write_corpus


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("text") / "squares.txt", lines=9)


@pytest.fixture(scope="module")
def run(text, tmp_path_factory):
    held_out = f"data.val_path={text}", "trainer.eval_tokens=1000"
    return train(tmp_path_factory.mktemp("run"), *held_out, "model.z_loss=0.1")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"), max_position_embeddings=32)


def evaluate(capsys, source, data, *flags):
    capsys.readouterr()
    assert exit_status("eval", source, "--data", data, "--json", "--device", "cpu", *flags) == 0
    return json.loads(capsys.readouterr().out)


def summed_loss(logits_of, ids, length):
    ids = torch.tensor(ids)
    windows = zip(ids[:-1].split(length), ids[1:].split(length), strict=True)
    with torch.no_grad():
        return sum(float(cross_entropy(logits_of(x[None])[0], y)) * len(y) for x, y in windows)


@pytest.mark.parametrize(("length", "batch"), [(16, 256), (16, 3), (7, 1), (500, 2)])
def test_each_token_is_scored_once(length, batch, run, text, capsys):
    figures = evaluate(capsys, run, text, "--sequence-length", length, "--batch-size", batch)
    ids = list(text.read_bytes())
    if length <= 16:
        loss = summed_loss(load_model(run), ids, length) / (len(ids) - 1)
        assert figures["loss"] == pytest.approx(loss, rel=1e-5)
    assert figures["tokens"] == figures["bytes"] == len(ids) - 1
    assert figures["perplexity"] == pytest.approx(math.exp(figures["loss"]))
    assert figures["bits_per_byte"] == pytest.approx(figures["loss"] / math.log(2))


def test_a_runs_held_out_file_gives_its_validation(run, text, capsys):
    figures = evaluate(capsys, run, text)
    assert figures["loss"] == pytest.approx(result(run)["val_loss"], rel=1e-6)
    assert figures["bits_per_byte"] == pytest.approx(result(run)["val_bits_per_byte"], rel=1e-6)
    assert curve(run, "val/bits_per_byte") == [(8, pytest.approx(figures["bits_per_byte"]))]
    assert exit_status("eval", run, "--data", text) == 0
    assert f"{figures['loss']:.4f}" in capsys.readouterr().out


def test_document_masks_follow_the_flag_and_never_the_source(tmp_path, capsys):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(f'{{"text": "{n} is {n}."}}\n' for n in range(40)))
    settings = f"data.path={rows}", f"data.val_path={rows}.val.jsonl", "trainer.eval_tokens=1000"
    held_out = tmp_path / "rows.jsonl.val.jsonl"
    held_out.write_text(rows.read_text().replace(" is ", " was "))
    plain = train(tmp_path / "plain", *settings, "optimizer.lr=0")
    masked = train(tmp_path / "masked", *settings, "optimizer.lr=0", "data.document_masks=true")
    assert result(plain)["val_loss"] != pytest.approx(result(masked)["val_loss"], rel=1e-6)
    for flags, like in ([], plain), (["--document-masks"], masked):
        for source in plain, masked:
            figures = evaluate(capsys, source, held_out, *flags)
            assert figures["document_masks"] == bool(flags)
            assert figures["loss"] == pytest.approx(result(like)["val_loss"], rel=1e-6)


@pytest.mark.parametrize(("context", "length", "left_out"), [(256, 128, 0), (64, 64, 1)])
def test_a_window_grows_to_fit_conversations(context, length, left_out, tmp_path, capsys):
    llama = save_llama(tmp_path / "llama", max_position_embeddings=context, vocab_size=1024)
    save_chat_tokenizer(llama)
    text = f"data.path={write_corpus(tmp_path / 'a.txt')}"
    run = tmp_path / "run"
    quick = "trainer.steps=1", "trainer.sample_tokens=0", "model.sequence_length=16"
    assert exit_status("train", f"init_from={llama}", text, *quick, f"hydra.run.dir={run}") == 0
    chats = write_rows(tmp_path / "a.jsonl", [turns("a", "b"), turns("a", "~" * 70)])
    figures = evaluate(capsys, run, chats)
    assert (figures["sequence_length"], figures["conversations_left_out"]) == (length, left_out)


def test_text_is_not_read_as_bytes_for_want_of_a_tokenizer(text, tmp_path, capsys):
    bare = save_llama(tmp_path / "bare", max_position_embeddings=16)
    (bare / "tokenizer.json").unlink()
    quick = "trainer.steps=1", "trainer.sample_tokens=0", f"hydra.run.dir={tmp_path / 'run'}"
    for line, named in [
        (["eval", bare, "--data", text], "--tokenizer=bytes"),
        (["train", f"init_from={bare}", f"data.path={text}", *quick], "data.tokenizer=bytes"),
    ]:
        assert exit_status(*line) == 2
        assert "has no tokenizer" in capsys.readouterr().err
        assert exit_status(*line, named) == 0


def test_all_of_a_folder_is_scored_whatever_its_files_are_called(run, tmp_path, capsys):
    for name in "train_0", "val_0", "test_0":
        np.arange(40, dtype=np.uint16).tofile(tmp_path / f"{name}.bin")
    assert evaluate(capsys, run, tmp_path)["tokens"] == 119


def test_a_hugging_face_model_has_the_loss_that_transformers_gives(llama, tmp_path, capsys):
    words = PROSE[:600] + " café 日本語 🙂 ΩЖ"
    (tmp_path / "a.txt").write_text(words, encoding="utf-8")
    figures = evaluate(capsys, llama, tmp_path / "a.txt")
    ids = load_tokenizer(llama).encode(words)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(llama)
    nats = summed_loss(lambda x: theirs(x).logits, ids, 32)
    size = len(words.encode()) - len(load_tokenizer(llama).decode(ids[:1]))
    assert (figures["tokens"], figures["bytes"]) == (len(ids) - 1, size)
    assert figures["loss"] == pytest.approx(nats / (len(ids) - 1), rel=1e-5)
    assert figures["bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_weights_of_16_bits_stay_so_and_give_the_same_logits(llama, device, tmp_path):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.bfloat16)
    theirs.save_pretrained(tmp_path)
    wide = load_model(tmp_path, device=device, precision="bf16")
    where, tokens = TrainerConfig(device=device, precision="bf16"), TOKENS[:, :32].to(device)
    with TrainedModel(tmp_path).session(where, DataConfig(), 32) as session, torch.no_grad():
        assert {x.dtype for x in session.model.parameters()} == {torch.bfloat16}
        assert {x.dtype for x in wide.parameters()} == {torch.float32}
        assert torch.equal(session.model(tokens), wide(tokens))


def test_ids_with_no_tokenizer_have_no_bits_per_byte(llama, tmp_path, capsys):
    transformers.AutoModelForCausalLM.from_pretrained(llama).save_pretrained(tmp_path / "bare")
    np.save(tmp_path / "ids.npy", TOKENS[0].numpy())
    figures = evaluate(capsys, tmp_path / "bare", tmp_path / "ids.npy")
    assert figures["tokens"] == TOKENS.shape[1] - 1
    assert (figures["bytes"], figures["bits_per_byte"]) == (None, None)


@pytest.mark.parametrize(("family", "opening"), [("gpt2", 0), ("llama3", 0), ("llama2", 1)])
def test_a_texts_tokens_stand_for_its_bytes(family, opening, tmp_path):
    """`opening` is the space that a tokenizer puts before a text."""
    tokenizer = load_tokenizer(save_tokenizer(family, tmp_path))
    text = AWKWARD.partition("<|endoftext|>")[0] + (
        "" if opening else "ΩЖ한\N{REPLACEMENT CHARACTER}"
    )
    ids = [*tokenizer.start, *tokenizer.encode(text), tokenizer.end]
    assert sum(map(tokenizer.byte_length, ids)) == len(text.encode()) + opening


def test_a_space_that_is_spelled_in_three_tokens_is_one_byte(tmp_path, capsys):
    save_with_fallback_bytes(model := save_llama(tmp_path / "m", max_position_embeddings=32), "aet")
    words = "a tree, and tea at the café. " * 20
    (tmp_path / "a.txt").write_text(words, encoding="utf-8")
    figures = evaluate(capsys, model, tmp_path / "a.txt", "--batch-size=1")
    assert figures["bytes"] == len(words.encode())


def test_mistakes_are_short_errors(run, llama, text, tmp_path, capsys):
    (tmp_path / "one.txt").write_text("a")
    np.full(9, 256, np.uint16).tofile(tmp_path / "wide.bin")
    for source, data, *flags, message in [
        (run, tmp_path / "absent", "doesn't exist"),
        (run, tmp_path / "one.txt", "too short"),
        (run, tmp_path / "wide.bin", "token id 256"),
        (tmp_path / "absent", text, "doesn't exist"),
        (llama, text, "--best", "no best checkpoint"),
        (run, text, "--batch-size=0", "whole number"),
    ]:
        assert exit_status("eval", source, "--data", data, *flags) == 2
        assert message in capsys.readouterr().err


def test_a_loaded_model_is_ready_and_leaves_the_generator_alone(run, llama, tmp_path):
    state = torch.get_rng_state()
    model = load_model(run)
    assert torch.equal(state, torch.get_rng_state())
    assert not model.training
    same = load_model(run / "checkpoints/step-00000008")
    assert torch.equal(model(TOKENS[:, :16]), same(TOKENS[:, :16]))
    short = TOKENS[:, :32]
    torch.testing.assert_close(
        load_model(llama)(short), their_logits(llama, short), atol=1e-4, rtol=0
    )
    with pytest.raises(UsageError, match="doesn't exist"):
        load_model(tmp_path / "absent")


def test_a_run_that_starts_from_weights_validates_them_first(run, text, tmp_path):
    other = f"data.path={write_corpus(tmp_path / 'other.txt')}"
    settings = f"init_from={run}", other, f"data.val_path={text}", "trainer.eval_tokens=1000"
    settings += ("trainer.max_loss=1e9",)
    train(tmp_path, *settings, "model.z_loss=0.1", "optimizer.lr=10", "trainer.steps=2")
    resume(tmp_path, "trainer.steps=3")
    steps, losses = zip(*curve(tmp_path, "val/loss"), strict=True)
    assert steps == (0, 2, 3)
    assert losses[0] == pytest.approx(result(run)["val_loss"]) == result(tmp_path)["best_val_loss"]
    assert checkpoints(tmp_path)[0] == "best-00000000"
    assert [step for step, _ in curve(run, "val/loss")] == [8]


def test_characters_that_the_tokenizer_drops_are_refused_unless_allowed(run, tmp_path, capsys):
    (path := tmp_path / "a.txt").write_text("café да\n" * 10)
    letters = "--tokenizer", save_letters(tmp_path)
    assert exit_status("eval", run, "--data", path, *letters) == 2
    assert "no token for 30 characters" in capsys.readouterr().err
    assert evaluate(capsys, run, path, *letters, "--drop-characters")["tokens"] == 29
