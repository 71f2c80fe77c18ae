import json
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orthotrain import DataFile, IdTokenizer, UsageError, load_tokenizer
from orthotrain.data import tokenizing
from tests.data.families import AWKWARD, FAMILIES, PROSE, save_tokenizer, trained

FRAGMENTS = [*re.findall(r"\s+|\S+", AWKWARD), "7" * 301, " " * 300, "=" * 299, PROSE[:400]]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    loaded = {name: load_tokenizer(save_tokenizer(name, folder / name)) for name in FAMILIES}
    return loaded | {"bytes": load_tokenizer("bytes")}


def streamed(tokenizer, *texts, chunk=1000):
    documents = [
        (DataFile(Path("a.txt")), [text[at : at + chunk] for at in range(0, len(text), chunk)])
        for text in texts
    ]
    return np.concatenate(
        [x["tokens"] for x in tokenizing.DocumentEncoder(tokenizer).blocks(documents)]
    ).tolist()


@pytest.mark.parametrize("family", FAMILIES)
@given(
    fragments=st.lists(st.sampled_from(FRAGMENTS), min_size=20, max_size=60),
    chunk=st.integers(1, 500),
    piece=st.integers(20, 200),
)
def test_tokens_are_those_of_the_whole_text_wherever_it_is_cut(
    tokenizers, family, fragments, chunk, piece
):
    text = "".join(fragments) + AWKWARD * 6
    whole = trained(family).encode(text, add_special_tokens=not text.startswith("<s>")).ids
    with mock.patch.multiple(tokenizing, PIECE=piece, BATCH=700):
        assert streamed(tokenizers[family], text, chunk=chunk) == whole


@pytest.mark.parametrize("spaces", range(296, 305))
def test_a_long_run_before_a_cut_is_paired_up_as_in_the_whole_text(tokenizers, spaces):
    run = " " * spaces
    text = ("Don't" * 18 + run + AWKWARD + run + "\n" + run + AWKWARD) * 5
    with mock.patch.multiple(tokenizing, PIECE=20, LONGEST_WORD=2000):
        assert streamed(tokenizers["llama2"], text) == trained("llama2").encode(text).ids


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tokenizer_is_never_given_a_long_document_whole(tokenizers, family):
    tokenizer, text = tokenizers[family], PROSE * 4
    with mock.patch.object(tokenizer, "encode_batch", wraps=tokenizer.encode_batch) as spy:
        assert streamed(tokenizer, text) == trained(family).encode(text).ids
    longest = max(len(text) for call in spy.call_args_list for text in call.args[0])
    assert longest < 1.1 * tokenizing.PIECE < len(text) / 2


@pytest.mark.parametrize("family", ["gpt2", "llama3", "llama2", "wordpiece"])
def test_text_without_spaces_is_cut_at_other_ends_of_words(tokenizers, family):
    text = "".join(FRAGMENTS).replace(" ", "") * 5
    with mock.patch.multiple(tokenizing, PIECE=7, SPACE_SEARCH=0, LONGEST_WORD=len(text) // 3):
        assert streamed(tokenizers[family], text) == trained(family).encode(text).ids


def test_a_tokenizer_with_no_unknown_token_is_given_whole_words(tmp_path):
    definition = IdTokenizer(0).definition()
    definition["model"]["vocab"] = {"strawberry": 0, "fields": 1}
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    tokenizer = load_tokenizer(tmp_path)
    assert streamed(tokenizer, "strawberry fields\n" * 3000) == [0, 1] * 3000
    with pytest.raises(UsageError, match=r"tokenizer\.json can't encode the text"):
        streamed(tokenizer, "forever")


def test_documents_are_parted_by_the_end_token_and_opened_by_the_start_token(tokenizers):
    one, two = (trained("llama2").encode(text).ids for text in ("the first", "the second"))
    assert one[0] == two[0] == 1
    assert streamed(tokenizers["llama2"], "the first", "", "the second") == [*one, 2, *two]


@pytest.mark.parametrize("form", ["<s>{}</s>", "<s> {}</s>\n", "{}</s>", "<s>{}"])
def test_a_document_that_has_its_own_start_or_end_token_gets_no_second_one(tokenizers, form):
    ids = streamed(tokenizers["llama2"], form.format(PROSE * 2), form.format("two"), "three")
    assert [token for token in ids if token in (1, 2)] == [1, 2, 1, 2, 1]


def test_an_end_token_that_opens_each_document_parts_them_already(tokenizers):
    ids = streamed(tokenizers["gpt2"], "<|endoftext|>one", "<|endoftext|>two")
    assert ids == trained("gpt2").encode("<|endoftext|>one<|endoftext|>two").ids


def test_without_an_end_token_documents_are_parted_by_one_line_end(tokenizers):
    assert bytes(streamed(tokenizers["bytes"], "a", "", "b\n", "c")) == b"a\nb\nc"


def test_text_with_nowhere_to_cut_is_refused_past_the_limit(tokenizers, monkeypatch):
    monkeypatch.setattr(tokenizing, "LONGEST_WORD", 30_000)
    assert streamed(tokenizers["gpt2"], "a" * 25_000) == trained("gpt2").encode("a" * 25_000).ids
    with pytest.raises(UsageError, match=r"a\.txt runs for more than 30,000 characters"):
        streamed(tokenizers["gpt2"], "a" * 35_000)
