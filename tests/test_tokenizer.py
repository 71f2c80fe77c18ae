import json
import sys

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from orthotrain import UsageError
from orthotrain.tokenizer import ByteTokenizer, IdTokenizer, load_tokenizer
from tests.data.families import AWKWARD, PROSE, save_tokenizer, trained


@given(st.text())
def test_the_saved_byte_tokenizer_gives_the_bytes(text):
    saved = tokenizers.Tokenizer.from_str(json.dumps(ByteTokenizer().definition()))
    assert saved.encode(text).ids == ByteTokenizer().encode(text) == list(text.encode())
    assert saved.decode(list(text.encode())) == text


@pytest.mark.parametrize("tokenizer", [ByteTokenizer(), IdTokenizer(700)])
def test_our_own_tokenizers_load_again_without_the_library(tokenizer, tmp_path, monkeypatch):
    tokenizer.save(tmp_path)
    ids = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("699 3").ids
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    again = load_tokenizer(tmp_path)
    assert (again.vocab_size, again.encode("699 3")) == (tokenizer.vocab_size, ids)


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    path = save_tokenizer("gpt2", tmp_path)
    for package in "tokenizers", "huggingface_hub":
        monkeypatch.setitem(sys.modules, package, None)
    for name, package in (path, "tokenizers"), ("someone/model", "huggingface_hub"):
        with pytest.raises(UsageError, match=rf"(?s)package {package}.*pip install ..\[hf\]"):
            load_tokenizer(name)


def test_saved_truncation_padding_and_dropout_are_turned_off(tmp_path):
    spoiled = tokenizers.Tokenizer.from_str(trained("gpt2").to_str())
    spoiled.enable_truncation(8)
    spoiled.enable_padding(length=4096)
    spoiled.model.dropout = 0.5
    spoiled.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).encode(PROSE[:999]) == trained("gpt2").encode(PROSE[:999]).ids


def test_the_configured_end_token_and_chat_template_survive_a_save(tmp_path):
    save_tokenizer("llama2", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "<unk>"}}')
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    load_tokenizer(tmp_path / "tokenizer.json").save(tmp_path / "again")
    again = load_tokenizer(tmp_path / "again")
    assert (again.start, again.end) == ((1,), 0)
    assert again.settings()["chat_template"] == "{{ messages }}"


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
