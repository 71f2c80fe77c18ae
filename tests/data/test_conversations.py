"""Chat data: its rows, how they are packed into batches, and what is held out."""

import datetime
import gzip
import json
import re
import time
from collections import Counter

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from orthotrain import Batches, DataConfig, ModelConfig, UsageError, load_corpus
from orthotrain.data import packing, sources
from tests.data.chats import TEMPLATES, random_rows, save_chat_tokenizer, turns, write_rows
from tests.data.corpora import load, rows, write

ROWS = random_rows(100)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return save_chat_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def ids(tokenizer):
    template = AutoTokenizer.from_pretrained(tokenizer).apply_chat_template
    return [tuple(template(row["messages"])["input_ids"]) for row in ROWS]


def packed(batches):
    """The ids of each document that has a target. All of its targets are its own next tokens."""
    found = []
    for batch in batches:
        assert (batch.documents.diff() >= 0).all()
        for tokens, targets, documents in zip(*vars(batch).values(), strict=True):
            for document in documents.unique():
                own, wanted = tokens[documents == document], targets[documents == document]
                if (counts := wanted != -100).any():
                    assert not counts[-1]
                    assert torch.equal(wanted[counts], own[1:][counts[:-1]])
                    found.append(tuple(own.tolist()))
    return found


def epoch(batches, caplog, number=0):
    samples = int(re.search(r"into (\d+) samples", caplog.text)[1])
    return packed(batches.train(number * samples + step + 1) for step in range(samples))


def test_an_epoch_has_each_conversation_whole_and_once(tmp_path, tokenizer, ids, caplog):
    caplog.set_level("INFO", "orthotrain")
    corpus = load(write_rows(tmp_path / "a.jsonl", ROWS), tokenizer=tokenizer)
    batches = Batches(corpus, ModelConfig(sequence_length=256), 1, 0)
    first, second = epoch(batches, caplog), epoch(batches, caplog, 1)
    assert first != second
    assert sorted(first) == sorted(second) == sorted(ids[:90])
    assert sorted(packed(batches.validation())) == sorted(ids[90:])
    assert set(packed(batches.validation(10))) < set(ids[90:])


def test_conversations_that_are_too_long_are_counted_and_left_out(tmp_path, tokenizer, ids, caplog):
    caplog.set_level("INFO", "orthotrain")
    corpus = load(write_rows(tmp_path / "a.jsonl", ROWS), tokenizer=tokenizer)
    sizes = [len(one) for one in ids[:90]]
    length = sorted(sizes)[70]
    batches = Batches(corpus, ModelConfig(sequence_length=length), 1, 0)
    assert sorted(epoch(batches, caplog)) == sorted(x for x in ids[:90] if len(x) <= length)
    lines = [line for line, size in enumerate(sizes, start=1) if size > length]
    assert f"{len(lines)} of 90 conversations in a.jsonl are longer" in caplog.text
    assert f"a.jsonl, line {lines[0]}.\n" in caplog.text
    with pytest.raises(UsageError, match=rf"(?s)90 of 90 conv.*sequence_length={max(sizes)}\."):
        Batches(corpus, ModelConfig(sequence_length=8), 1, 0)


@given(st.lists(st.integers(1, 70), min_size=1, max_size=200), st.integers(1, 64))
def test_packing_places_each_conversation_that_fits_once(sizes, length):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_BLOCK", 16)
        packs = packing.Packing(np.cumsum([5, *sizes]), length)
    samples = [packs[n] for n in range(len(packs))]
    fitting = [n for n, size in enumerate(sizes) if size <= length]
    assert sorted(n for sample in samples for n in sample) == fitting
    assert all(0 < sum(sizes[n] for n in sample) <= length for sample in samples)
    assert packs.too_long == len(sizes) - len(fitting)


@pytest.mark.parametrize(
    ("median", "spread", "length"), [(75, 0.1, 512), (60, 0.3, 256), (300, 0.8, 2048)]
)
def test_a_typical_set_has_under_two_percent_of_padding(median, spread, length):
    sizes = np.random.default_rng(0).lognormal(np.log(median), spread, 1000).astype(np.int64) + 1
    packs = packing.Packing(np.cumsum([0, *sizes]), length)
    assert packs.padding == pytest.approx(1 - sizes[sizes <= length].sum() / (len(packs) * length))
    assert packs.padding < 0.02


@pytest.mark.parametrize("length", [5000, 2**17 + 1])
def test_a_long_context_is_packed_soon_and_tightly(length):
    drawn = np.random.default_rng(0).lognormal(np.log(length / 10), 1, 20_000)
    sizes, start = np.array([1, length, length + 1, *drawn], np.int64), time.process_time()
    packs = packing.Packing(np.cumsum([0, *sizes]), length)
    assert time.process_time() - start < 5  # token by token, the longer one takes minutes
    samples = [packs[n] for n in range(len(packs))]
    assert sorted(n for x in samples for n in x) == np.flatnonzero(sizes <= length).tolist()
    assert max(sizes[sample].sum() for sample in samples) == length
    assert packs.padding < 0.005


def test_the_packing_is_pinned_since_resumed_runs_depend_on_it():
    packs = packing.Packing(np.cumsum([0, 3, 7, 2, 5, 5, 4, 4, 11]), 10)
    assert [packs[n] for n in range(len(packs))] == [[1, 0], [3, 4], [5, 2, 6]]
    bounds = np.cumsum([0, 4097, 4095, 4088])  # in units of 4 tokens, the first two don't fit
    assert [packing.Packing(bounds, 8192)[n] for n in range(2)] == [[0, 2], [1]]


def test_every_format_gives_the_same_corpus(tmp_path, tokenizer):
    plain = write_rows(tmp_path / "a.jsonl", ROWS)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    write(tmp_path / "a.jsonl.gz", gzip.compress(plain.read_bytes()))
    write_rows(tmp_path / "folder/1.jsonl", ROWS[:40])
    write_rows(tmp_path / "folder/2.jsonl", [row | {"id": 7} for row in ROWS[40:]])
    write(tmp_path / "folder/README.md", "About these conversations")
    names = "a.jsonl", "a.parquet", "a.jsonl.gz", "folder"
    found = {load(tmp_path / name, tokenizer=tokenizer).fingerprint for name in names}
    renamed = write_rows(tmp_path / "b.jsonl", [{"turns": row["messages"]} for row in ROWS])
    assert found == {load(renamed, tokenizer=tokenizer, field="turns").fingerprint}
    write(tmp_path / "folder/notes.txt", "Text")
    with pytest.raises(UsageError, match=r"notes\.txt is text, in a folder of conversations"):
        load(tmp_path / "folder", tokenizer=tokenizer)


def test_the_text_beside_a_conversation_is_read_if_it_is_named(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [row | {"text": "Hello"} for row in ROWS])
    assert bytes(load(path, field="text").parts[0].tokens[:12]) == b"Hello\nHello\n"
    resumed = load_corpus(DataConfig(path=path), resuming="2-")  # release 0.2.0 read the text
    assert bytes(resumed.parts[0].tokens[:12]) == b"Hello\nHello\n"


def test_another_template_or_other_counted_tokens_are_another_corpus(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [turns("a", "b", "c", "d")] * 2)
    found = {
        load(path, tokenizer=save_chat_tokenizer(tmp_path, TEMPLATES[name])).fingerprint
        for name in ("trimming", "chatml")
    }
    path.write_text(path.read_text().replace('"b"', '"b", "weight": 0'))
    assert len({*found, load(path, tokenizer=tmp_path).fingerprint}) == 3


def test_a_resumed_run_keeps_the_date_that_its_template_printed(tmp_path, monkeypatch):
    class Tomorrow(datetime.date):
        @classmethod
        def today(cls):
            return datetime.date.today() + datetime.timedelta(1)

    folder = save_chat_tokenizer(tmp_path, "{{ strftime_now('%d %b') }}" + TEMPLATES["chatml"])
    config = DataConfig(path=write_rows(tmp_path / "a.jsonl", ROWS[:5]), tokenizer=str(folder))
    first = load_corpus(config)
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(ROWS[0]["messages"])
    assert first.parts[0].tokens[:20].tolist() == theirs["input_ids"][:20]
    monkeypatch.setattr(sources, "date", Tomorrow)
    assert load_corpus(config).parts[0].summary != first.parts[0].summary
    assert load_corpus(config, resuming=first.fingerprint).fingerprint == first.fingerprint


def test_a_mixture_with_text_masks_its_documents_too(tmp_path, tokenizer, ids):
    chat = write_rows(tmp_path / "chat/train.jsonl", ROWS[:80]).parent
    write_rows(chat / "val.jsonl", ROWS[80:])
    text = write(tmp_path / "a.jsonl", rows(*["the type of an object"] * 900))
    corpus = load([text, chat], tokenizer=tokenizer, weights=[3, 1])
    batches = Batches(corpus, ModelConfig(sequence_length=256), 8, 0)
    samples = [batches.train(1)[n : n + 1] for n in range(8)]
    assert Counter(bool((one.targets == -100).any()) for one in samples) == {False: 6, True: 2}
    assert all(one.documents.max() > 0 for one in samples)
    assert sorted(packed(batches.validation(None, corpus.val[1]))) == sorted(ids[80:])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": "Hello"}, 'has "Hello" as its "messages"'),
        ({"messages": []}, "one or more messages"),
        ({"messages": ["Hello"]}, 'message 1 of "messages" is "Hello"'),
        ({"messages": [{"by": "gpt", "value": "a"}]}, "no \"role\", only ['by', 'value']"),
        ({"messages": [{"role": "bot", "content": "a"}]}, 'the role "bot"'),
        ({"messages": [{"role": "user"}]}, 'has no "content"'),
        (turns("a", None), 'message 2 of "messages" has null as its "content"'),
        (turns("a", [{"type": "text"}]), "must be a string"),
        (turns("a"), "no message of the assistant's"),
        (turns("a", "\ud83d"), "half of a character"),
        (turns("a", "<|stop|>\ue000\uf8fe1\ue001"), "keeps for its own use"),
        (turns("a", "b") | {"tools": "clock"}, 'as its "tools"'),
        ({"prompt": "a"}, 'nor both a "prompt" and a "completion"'),
        ({"prompt": "a", "completion": 4}, 'has 4 as its "completion"'),
        ({"text": "a"}, "Keep text in files of its own"),
        ('{"messages": [', "is not valid JSON"),
        ('{"messages": [}', 'such as {"messages": [...]}'),
    ],
)
def test_a_bad_row_gets_its_file_its_line_and_the_cause(tmp_path, tokenizer, row, cause):
    bad = row if isinstance(row, str) else json.dumps(row)
    path = write(tmp_path / "a.jsonl", f"{json.dumps(ROWS[0])}\n\n{bad}\n")
    with pytest.raises(UsageError, match=rf"a\.jsonl, line 3\b.*{re.escape(cause)}"):
        load(path, tokenizer=tokenizer)


def test_a_call_in_parquet_does_not_get_the_arguments_of_other_rows(tmp_path):
    template = TEMPLATES["chatml"].replace("m.content", "m.content ~ m.tool_calls | list | tojson")
    tokenizer = save_chat_tokenizer(tmp_path / "tokenizer", template)
    chats = [turns("a", "b"), turns("a", "b")]
    for row, argument in zip(chats, ["city", "zone"], strict=True):
        row["messages"][1]["tool_calls"] = [{"name": "f", "arguments": {argument: "x"}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(chats), tmp_path / "a.parquet")
    paths = tmp_path / "a.parquet", write_rows(tmp_path / "a.jsonl", chats)
    assert len({load(path, tokenizer=tokenizer).fingerprint for path in paths}) == 1


def test_messages_in_another_field_need_a_template_too(tmp_path):
    row = {"chat": ROWS[0]["messages"], "prompt": "a", "completion": "b"}
    with pytest.raises(UsageError, match="line 1 holds messages, but the tokenizer has no chat"):
        load(write_rows(tmp_path / "a.jsonl", [row] * 2), field="chat")


def test_a_single_conversation_needs_held_out_data_of_its_own(tmp_path, tokenizer):
    path, other = (write_rows(tmp_path / name, ROWS[:1]) for name in ("a.jsonl", "b.jsonl"))
    with pytest.raises(UsageError, match="only one conversation"):
        load(path, tokenizer=tokenizer)
    assert len(load(path, tokenizer=tokenizer, val_path=other).train[0].examples) == 1


def test_a_run_of_release_0_2_0_keeps_the_rules_that_it_began_with(tmp_path):
    template = TEMPLATES["chatml"].replace("m.content", "m.content ~ m.tool_calls | list | tojson")
    rows = [turns("a", "b<|pause|>") | {"system": "Be kind", "label": 0}, turns("c", "d")]
    rows[1]["messages"][1]["tool_calls"] = [{"name": "f", "arguments": '{"a":1}'}]
    path, folder = write_rows(tmp_path / "a.jsonl", rows), save_chat_tokenizer(tmp_path, template)
    config = DataConfig(path=path, tokenizer=str(folder), field="text")
    stored = "2-343a2210e6291aa41f42156a2ab7f74046e134fa75d7169524d6b77efc551b40"
    assert load_corpus(config, resuming=stored).fingerprint == stored
    with pytest.raises(UsageError, match='line 1 has 0 as its "label"'):  # though it is cached
        load_corpus(config)
