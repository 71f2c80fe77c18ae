import json
import os
import subprocess
import sys

import pytest

from orthotrain import DataConfig, UsageError
from orthotrain.data import load_corpus, text
from tests.data.corpora import TEXT, all_ids, load, write
from tests.data.families import save_tokenizer, trained

LINES = "".join(json.dumps({"id": 1, "text": line}) + "\n" for line in TEXT.splitlines(True))


def test_the_default_corpus_is_real_text_with_its_last_tenth_held_out():
    corpus = load_corpus(DataConfig())
    assert b'The "assert" statement' in bytes(corpus.train)
    assert len(corpus.val) == pytest.approx(len(corpus.train) / 9, abs=2)
    assert len(corpus.train) > 350_000


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("plain.txt", TEXT.encode(), "utf-8"),
        ("mes données/café 1.txt", TEXT.encode(), "utf-8"),
        ("marked.txt", TEXT.encode("utf-8-sig"), "utf-8"),
        ("windows.txt", TEXT.replace("\n", "\r\n").encode(), "utf-8"),
        ("notepad.txt", TEXT.replace("\n", "\r\n").encode("utf-16"), "utf-16"),
        ("unmarked.txt", TEXT.encode("utf-16-le"), "utf-16-le"),
        ("western.txt", TEXT.encode("cp1252"), "cp1252"),
        ("plain.jsonl", LINES.encode(), "utf-8"),
        ("LOOSE.JSONL", f"\n{LINES}".replace("\n", "\r\n \r\n").encode("utf-8-sig"), "utf-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_however_a_text_is_saved_its_tokens_are_the_same(
    tmp_path, monkeypatch, name, content, encoding
):
    clean = load(write(tmp_path / "clean.txt", TEXT))
    monkeypatch.setattr(text, "CHUNK", 1)  # so that a read ends at the mark, and between CR and LF
    corpus = load(write(tmp_path / name, content), encoding=encoding)
    assert bytes(all_ids(corpus)) == TEXT.encode()
    assert corpus.fingerprint == clean.fingerprint


def test_the_locale_changes_nothing(tmp_path):
    path = write(tmp_path / "café.txt", TEXT)
    script = "import sys; from tests.data.corpora import *; print(all_ids(load(sys.argv[1])))"
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    printed = subprocess.check_output(
        [sys.executable, "-c", script, path], env=os.environ | ascii_only
    )
    assert bytes(json.loads(printed)) == TEXT.encode()


def test_a_folder_is_read_in_order_of_name_without_its_clutter(tmp_path):
    files = {"b/2.md": "three", "b/1.jsonl": '{"text": "two"}', "a.txt": "\ufeffone\n", "c": ""}
    files |= {".DS_Store": b"\xff", ".git/HEAD": "no", "b/Thumbs.db": b"\xff"}
    outputs = "a/config.json", "a/result.json", "b/multirun.yaml", "c/.hydra/x", "c/gate.log"
    files |= {f"runs/{name}": "no" for name in (*outputs, "d/optimization_results.yaml")}
    for name, content in files.items():
        write(tmp_path / name, content)
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert bytes(all_ids(load(tmp_path))) == b"one\ntwo\nthree"


def test_a_tokenizer_json_gives_the_library_s_ids(tmp_path):
    corpus = load(write(tmp_path / "a.txt", TEXT), tokenizer=save_tokenizer("gpt2", tmp_path))
    assert all_ids(corpus) == trained("gpt2").encode(TEXT).ids
    assert corpus.vocab_size == trained("gpt2").get_vocab_size()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\xef\xbb\xbf", "is empty"),
        ("a.jsonl", b"\n\n", "is empty"),
        ("a.txt", "café noir".encode("cp1252"), "data.encoding"),
        ("a.txt", "text".encode("utf-16"), "data.encoding"),
        ("a.txt", "text".encode("utf-16-le"), "data.encoding"),
        ("a.jsonl", '{"text": "café"}'.encode("cp1252"), "data.encoding"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"body": "a"}', "line 1 has no \"text\" field, only ['body']"),
        ("a.jsonl", b'{"text": null}', 'line 1 has null as its "text"'),
        ("a.json", b'[{"text": "a"}]', "line 1 is not a JSON object"),
        ("a.jsonl", rb'{"text": "\ud83d"}', "half of a character"),
        ("a.jsonl", b'{"text": "%s"}' % (b"a" * 99), "past the limit of 100 characters"),
        ("a.jsonl.gz", b"\x1f\x8b", "Unpack it"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setattr(text, "LONGEST_JSON_LINE", 100)
    with pytest.raises(UsageError) as refusal:
        load(write(tmp_path / name, content))
    assert str(tmp_path / name) in str(refusal.value)
    assert cause in str(refusal.value)


def test_a_bad_setting_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"data\.path=.*nowhere\.txt doesn't exist"):
        load(tmp_path / "nowhere.txt")
    with pytest.raises(UsageError, match=r"data\.path= doesn't exist"):
        load("")
    with pytest.raises(UsageError, match="is an empty folder"):
        load(tmp_path)
    path = write(tmp_path / "a.txt", TEXT)
    with pytest.raises(UsageError, match=r"data\.encoding=klingon is not a text encoding"):
        load(path, encoding="klingon")
    with pytest.raises(UsageError, match=r"data\.tokenizer=mine\.json .* doesn't exist"):
        load(path, tokenizer="mine.json")
