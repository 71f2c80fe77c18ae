import json
import sys
from pydoc_data.topics import topics
from unittest import mock

import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from orthotrain import ByteTokenizer, IdTokenizer, UsageError, load_tokenizer
from tests.data.corpora import write
from tests.data.families import (
    AWKWARD,
    PROSE,
    SIDE_FILES,
    save_letters,
    save_tokenizer,
    save_with_fallback_bytes,
    trained,
)
from tests.huggingface.commands import read_folder


@given(st.text())
def test_the_saved_byte_tokenizer_gives_the_bytes(text):
    saved = tokenizers.Tokenizer.from_str(json.dumps(ByteTokenizer().definition()))
    assert saved.encode(text).ids == ByteTokenizer().encode(text) == list(text.encode())
    assert saved.decode(list(text.encode())) == text


@pytest.mark.parametrize("tokenizer", [ByteTokenizer(), IdTokenizer(700)])
def test_our_own_tokenizers_load_again_without_the_library(tokenizer, tmp_path, monkeypatch):
    tokenizer.save(tmp_path)
    ids = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("699 3").ids
    for package in "tokenizers", "transformers":
        monkeypatch.setitem(sys.modules, package, None)
    again = load_tokenizer(tmp_path)
    assert (again.vocab_size, again.encode("699 3")) == (tokenizer.vocab_size, ids)


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    path = save_tokenizer("gpt2", tmp_path)
    folder = write(tmp_path / "more" / "tokenizer_config.json", "{}").parent
    needs = {path: "tokenizers", "someone/model": "huggingface_hub", folder: "transformers"}
    for package in needs.values():
        monkeypatch.setitem(sys.modules, package, None)
    for name, package in needs.items():
        with pytest.raises(UsageError, match=rf"package {package}.*hf extra: pip install"):
            load_tokenizer(name)


def test_saved_truncation_padding_and_dropout_are_turned_off(tmp_path):
    spoiled = tokenizers.Tokenizer.from_str(trained("gpt2").to_str())
    spoiled.enable_truncation(8)
    spoiled.enable_padding(length=4096)
    spoiled.model.dropout = 0.5
    spoiled.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).encode(PROSE[:999]) == trained("gpt2").encode(PROSE[:999]).ids


def as_transformers_has_it(folder):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ids = theirs(MARKED, add_special_tokens=False).input_ids
    return ids, len(theirs), theirs.eos_token_id, theirs.pad_token_id, theirs.chat_template


MARKED = AWKWARD + " <|stop|> a<pad>b <tool> the"


@pytest.mark.parametrize("case", SIDE_FILES)
def test_side_files_give_the_ids_end_and_template_of_transformers(case, tmp_path):
    folder = save_tokenizer("gpt2", tmp_path / "source", SIDE_FILES[case]).parent
    expected = ids, size, end, _, _ = as_transformers_has_it(folder)
    ours = load_tokenizer(folder)
    assert (ours.encode(MARKED), ours.vocab_size, ours.end) == (ids, size, end)
    assert ours.source_files() == read_folder(folder)

    ours.save(tmp_path / "saved")
    assert as_transformers_has_it(tmp_path / "saved") == expected
    write(tmp_path / "saved" / "checkpoint.json", "{}")
    with mock.patch.dict(sys.modules, transformers=None):
        again = load_tokenizer(tmp_path / "saved")
    assert (again.encode(MARKED), again.end, again.settings()) == (ids, end, ours.settings())


def test_a_tokenizer_json_of_any_name_gets_the_side_files_beside_it(tmp_path):
    path = save_tokenizer("gpt2", tmp_path, SIDE_FILES["special_tokens_map"])
    expected = load_tokenizer(path).encode(MARKED)
    assert expected != trained("gpt2").encode(MARKED).ids
    assert load_tokenizer(path.rename(tmp_path / "mine.json")).encode(MARKED) == expected


def test_an_older_vocabulary_loads_and_a_missing_one_is_refused(tmp_path):
    write(tmp_path / "tokenizer_config.json", '{"tokenizer_class": "GPT2Tokenizer"}')
    with pytest.raises(UsageError, match=r"has no tokenizer\.json"):
        load_tokenizer(tmp_path)
    trained("gpt2").model.save(str(tmp_path))
    assert load_tokenizer(tmp_path).encode(PROSE[:999]) == trained("gpt2").encode(PROSE[:999]).ids


def test_a_side_file_that_transformers_rejects_is_a_usage_error(tmp_path):
    save_tokenizer("gpt2", tmp_path, {"tokenizer_config.json": "{"})
    with pytest.raises(UsageError, match="Transformers can't load the tokenizer of"):
        load_tokenizer(tmp_path)


def test_a_prompt_that_has_the_start_token_gets_no_second_one(tmp_path):
    tokenizer = load_tokenizer(save_tokenizer("llama2", tmp_path))
    for prompt in "the end", "<s>the end", "<s> the end", "<s>":
        ids = tokenizer.encode_prompt(prompt)
        assert (ids[0], ids.count(1)) == (1, 1)
    assert tokenizer.encode_prompt("\n<s>the end").count(1) == 1


def test_characters_that_get_no_token_are_counted(tmp_path):
    letters = load_tokenizer(save_letters(tmp_path))
    assert letters.dropped("Ab é, cé<end>") == {"é": 2, ",": 1}
    for family in "gpt2", "llama2", "unigram", "wordpiece":
        assert not load_tokenizer(save_tokenizer(family, tmp_path)).dropped(AWKWARD + "\x04ж")


@pytest.mark.network
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
        "google-t5/t5-small",
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_a_hub_tokenizer_gives_the_ids_of_transformers(name):
    text = "".join(topics.values()) + AWKWARD
    ours, theirs = load_tokenizer(name), transformers.AutoTokenizer.from_pretrained(name)
    assert ours.encode(text) == theirs(text, add_special_tokens=False).input_ids
    assert ours.end == (theirs.sep_token_id if theirs.eos_token is None else theirs.eos_token_id)
    assert ours.settings().get("chat_template") == theirs.chat_template


@pytest.mark.parametrize("family", ["bytes", "gpt2", "llama2"])
def test_streamed_text_joins_up_to_the_whole(family, tmp_path):
    tokenizer = load_tokenizer(family if family == "bytes" else save_tokenizer(family, tmp_path))
    ids = tokenizer.encode(AWKWARD)
    pieces = list(tokenizer.decode_stream(ids[2:], after=ids[:2]))
    assert tokenizer.decode(ids[:2]) + "".join(pieces) == tokenizer.decode(ids)
    assert len(pieces) > len(ids) / 2


def test_a_stream_that_ends_inside_a_character_shows_it():
    assert list(ByteTokenizer().decode_stream(b"a\xc3\xa9\xc3")) == ["a", "é", "\ufffd"]


@pytest.mark.parametrize(
    ("content", "cause"), [("{", "can't be read as JSON"), ('{"a": 1}', "is not a tokenizer.json")]
)
def test_a_file_that_is_no_tokenizer_is_named(tmp_path, content, cause):
    (tmp_path / "mine.json").write_text(content)
    with pytest.raises(UsageError, match=f"mine.json {cause}"):
        load_tokenizer(tmp_path / "mine.json")


def counted_bytes(tokenizer, text):
    ids = np.array([*tokenizer.start, *tokenizer.encode(text)] * 2)
    return tokenizer.count_bytes(np.append(tokenizer.end or 0, ids[:-1]), ids) / 2


@pytest.mark.parametrize("letters", ["aet", "aet▁"])
@pytest.mark.parametrize("decoder", [None, "ByteFallback", "Metaspace", "Fuse", "CTC"])
def test_fallback_bytes_stand_for_the_texts_own_whatever_the_decoder(tmp_path, letters, decoder):
    decoder = decoder and getattr(tokenizers.decoders, decoder)()
    tokenizer = load_tokenizer(save_with_fallback_bytes(tmp_path, letters, decoder))
    text = "a  tree, ▂ café 日本語 斁\n🙂 "
    assert counted_bytes(tokenizer, text) == len(text.encode())


def test_word_pieces_stand_for_their_letters_and_the_spaces_between_words(tmp_path):
    tokenizer, text = load_tokenizer(save_tokenizer("wordpiece", tmp_path)), " the types, of it."
    assert counted_bytes(tokenizer, text) == len(text)
