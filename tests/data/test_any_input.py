"""Whatever a file holds, it is read right or refused with a short message that names it."""

import gzip
import itertools
import json
from itertools import groupby, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from orthotrain import DataConfig, UsageError, load_corpus, load_tokenizer
from tests.data.chats import TEMPLATES, save_chat_tokenizer, turns
from tests.data.corpora import all_ids, load, rows, write
from tests.data.test_formats import SAVERS
from tests.data.test_text import parquet
from tests.data.test_token_files import llm_c, npy

WORDS = st.text(st.characters(codec="utf-8"), max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=3,
)
IDS = list(range(1000, 50_000, 163))
WHOLE_FILES = {
    "a.bin": llm_c(IDS),
    "a.npy": npy(np.array(IDS, "<i4")),
    "a.jsonl": rows("one", "café").encode(),
    "a.jsonl.gz": gzip.compress(rows("one", "café").encode(), mtime=0),
    "a.parquet": parquet(["one", "café"]),
    **{
        f"a.{kind}": SAVERS[kind]([{"text": "one"}, {"text": "café"}])
        for kind in ("json", "csv", "arrow")
    },
}


@pytest.fixture(scope="module")
def new_folder(tmp_path_factory):
    root, numbers = tmp_path_factory.mktemp("inputs"), itertools.count()
    return lambda: root / str(next(numbers))


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """Ours and Transformers', with a template that prints a tool's calls."""
    calls = "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
    template = TEMPLATES["chatml"].replace("{{ m.content }}", calls)
    folder = save_chat_tokenizer(tmp_path_factory.mktemp("tokenizer"), template)
    return load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)


def read_or_refused(path, tokenizer=None, place=""):
    """The corpus, or None after a refusal that names the file and `place`."""
    try:
        return load_corpus(DataConfig(path=str(path)), tokenizer)
    except UsageError as error:
        message = str(error)
    assert f"{path}{place}" in message
    assert len(message.replace(str(path), "")) < 600
    return None


@given(
    st.lists(st.integers(0, 2**16 - 1), min_size=2, max_size=40),
    st.lists(st.sampled_from(["uint16", "uint32", ">u2", "<i8"]), min_size=1, max_size=4),
)
def test_shards_of_any_types_are_their_ids_end_to_end(new_folder, ids, kinds):
    folder, magic = new_folder(), {"uint16": 20240520, "uint32": 20240801}
    for number, kind in enumerate(kinds):
        if kind in magic:
            write(folder / f"{number}.bin", llm_c(ids, magic[kind]))
        else:
            write(folder / f"{number}.npy", npy(np.array(ids, kind)))
    assert all_ids(load(folder)) == ids * len(kinds)


@pytest.mark.parametrize("name", WHOLE_FILES)
@settings(max_examples=40)
@given(st.integers(0, 130), st.integers(0, 3), st.binary(max_size=3), st.booleans())
def test_a_damaged_file_is_read_or_refused(new_folder, name, place, removed, added, from_the_end):
    whole = WHOLE_FILES[name]
    place = max(len(whole) - place, 0) if from_the_end else place
    read_or_refused(write(new_folder() / name, whole[:place] + added + whole[place + removed :]))


@pytest.mark.parametrize("name", ["a.bin", "a.npy", "a.jsonl.gz", "a.parquet", "a.json"])
@settings(max_examples=10)
@given(st.floats(0.01, 0.99))
def test_a_file_that_states_its_size_is_refused_when_cut_short(new_folder, name, share):
    whole = WHOLE_FILES[name]
    cut = whole[: max(12, int(len(whole) * share))]
    assert read_or_refused(write(new_folder() / name, cut)) is None


@given(st.lists(WORDS.filter(bool), min_size=1), st.sampled_from(["\n", "\r\n\r\n"]), st.booleans())
def test_json_lines_give_their_texts_however_they_are_spelled(new_folder, texts, end, escaped):
    lines = end.join(json.dumps({"text": text}, ensure_ascii=escaped) for text in texts)
    expected = "".join(text.removesuffix("\n") + "\n" for text in texts[:-1]) + texts[-1]
    assert bytes(all_ids(load(write(new_folder() / "a.jsonl", lines)))) == expected.encode()


@given(VALUES | st.fixed_dictionaries({"text": VALUES}))
def test_any_json_is_a_text_or_is_refused_with_its_line(new_folder, row):
    path = write(new_folder() / "a.jsonl", rows("first") + json.dumps(row))
    if corpus := read_or_refused(path, place=", line 2"):
        assert bytes(all_ids(corpus)).decode().rstrip() == f"first\n{row['text']}".rstrip()


def read_second_row(folder, row, tokenizer):
    """Its ids and the text of each run of them that counts, or None if the row is refused."""
    path = write(folder / "a.jsonl", f"{json.dumps(turns('a', 'b'))}\n{json.dumps(row)}")
    if not (corpus := read_or_refused(path, tokenizer, ", line 2")):
        return None
    chats = corpus.parts[0].examples
    _, (first, stop) = pairwise(chats.bounds)
    ids = chats.tokens[first:stop].tolist()
    runs = groupby(zip(ids, chats.counted[first:stop], strict=True), lambda pair: pair[1])
    return ids, [tokenizer.decode(x for x, _ in run) for counts, run in runs if counts]


# What could be mistaken for the template's own text, or for the marks that find its turns.
TRAPS = "<|stop|>", "<|start|>assistant\n", "\ue000\uf8fe1", "\n", " ", "{{ x }}", "a", "日"


@settings(max_examples=50)
@given(st.lists(st.lists(st.sampled_from(TRAPS), max_size=3).map("".join), min_size=2, max_size=5))
def test_any_content_gets_transformers_ids_and_only_the_answers_count(
    new_folder, tokenizers, contents
):
    ours, theirs = tokenizers
    row = turns(*contents)
    ids, counted = read_second_row(new_folder(), row, ours)
    assert ours.decode(ids) == theirs.apply_chat_template(row["messages"], tokenize=False)
    assert ids.count(ours.end) == len(contents) + 1  # with the system prompt's, and no typed one
    if "<|" not in "".join(contents):
        assert ids == theirs.apply_chat_template(row["messages"])["input_ids"]
    # The line end of the header joins a token with any white space that opens the answer.
    assert [x.lstrip("\n") for x in counted] == [
        f"{x}<|stop|>".lstrip("\n") for x in contents[1::2]
    ]


OPTIONS = st.dictionaries(st.sampled_from(["self", "messages", "prompt", "tokenize", "x"]), VALUES)
ROW_FIELDS = "messages", "prompt", "completion", "text", "system", "tools", "chat_template_kwargs"
ROW_FIELDS += "conversations", "input", "history", "documents", "functions", "label", "images"
MESSAGE_KEYS = "role", "content", "weight", "train", "tool_calls", "function_call", "thinking"


@settings(max_examples=100)
@given(st.sampled_from([*ROW_FIELDS, *MESSAGE_KEYS]), VALUES | OPTIONS)
def test_a_conversation_with_any_value_in_a_field_is_read_or_refused_with_its_line(
    new_folder, tokenizers, name, value
):
    row = turns("a", "b")
    (row if name in ROW_FIELDS else row["messages"][1])[name] = value
    if found := read_second_row(new_folder(), row, tokenizers[0]):
        (counted,) = found[1]
        assert counted.endswith("<|stop|>")
        assert "<|start|>" not in counted
