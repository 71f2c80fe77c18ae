import bz2
import gzip
import io
import json
import lzma
import os
import random
import subprocess
import sys

import pyarrow.parquet
import pytest
from backports import zstd

from orthotrain import DataConfig, DataFile, UsageError, load_corpus
from tests.data.corpora import TEXT, all_ids, load, rows, train_ids, val_ids, write
from tests.data.families import save_letters, save_tokenizer, trained

LINES = rows(*TEXT.splitlines(True))


def parquet(texts, column="text"):
    table = pyarrow.table({"id": list(range(len(texts))), column: texts})
    pyarrow.parquet.write_table(table, buffer := io.BytesIO(), row_group_size=50)
    return buffer.getvalue()


def test_the_default_corpus_is_real_text_with_its_last_tenth_held_out():
    corpus = load_corpus(DataConfig())
    train, val = bytes(train_ids(corpus)), val_ids(corpus)
    assert b'The "assert" statement' in train
    assert len(val) == pytest.approx(len(train) / 9, abs=2)
    assert len(train) > 350_000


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
        ("windows.txt.gz", gzip.compress(TEXT.replace("\n", "\r\n").encode("utf-16")), "utf-16"),
        ("c4.json.gz", gzip.compress(LINES.encode("utf-8-sig")), "utf-8"),
        (
            "frames.jsonl.zst",
            b"".join(map(zstd.compress, LINES.encode().splitlines(True))),
            "utf-8",
        ),
        ("plain.bz2", bz2.compress(TEXT.encode()), "utf-8"),
        ("plain.txt.XZ", lzma.compress(TEXT.encode()), "utf-8"),
        ("plain.parquet", parquet(TEXT.splitlines(True)), "utf-8"),
        ("LOOSE.JSONL", f"\n{LINES}".replace("\n", "\r\n \r\n").encode("utf-8-sig"), "utf-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_however_a_text_is_saved_its_tokens_are_the_same(
    tmp_path, monkeypatch, name, content, encoding
):
    clean = load(write(tmp_path / "clean.txt", TEXT))
    monkeypatch.setattr(
        DataFile, "CHUNK", 1
    )  # so that a read ends at the mark, and between CR and LF
    corpus = load(write(tmp_path / name, content), encoding=encoding)
    assert bytes(all_ids(corpus)) == TEXT.encode()
    assert corpus.fingerprint == clean.fingerprint


def test_the_locale_changes_nothing_and_no_optional_library_is_imported(tmp_path):
    path = write(tmp_path / "café.txt", TEXT)
    write(tmp_path / "café.jsonl", rows(TEXT, TEXT))
    script = """import sys, orthotrain as o
from tests.data.corpora import *
o.RunPlan(o.Config(data=o.DataConfig(path=sys.argv[1].replace(".txt", ".jsonl")))).batch(1)
print(all_ids(load(sys.argv[1])))
assert not sys.modules.keys() & {"transformers", "tokenizers", "jinja2", "pyarrow"}"""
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
        ("a.txt", "Привет мир".encode("utf-16-be"), "data.encoding"),
        ("a.txt", "text".encode("utf-32"), "data.encoding"),
        ("a.jsonl", '{"text": "café"}'.encode("cp1252"), "data.encoding"),
        ("a.jsonl", rows(*"a" * 999).encode() + b'{"text": "\xe9"}', "line 1000 is not text"),
        ("a.jsonl", b'{"text": "a"}\n\0\0', "line 2 is not text"),
        ("a.tok", random.Random(0).randbytes(999), "If it is not text"),
        ("a.ids", b"\x01\0\x02\x01\0\x03\x09\0" * 9, "If it is not text"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"body": "a"}', "line 1 has no \"text\" field, only ['body']"),
        ("a.jsonl", b'{"text": null}', 'line 1 has null as its "text"'),
        ("a.jsonl", b'[{"text": "a"}]', "one array, end its name with .json"),
        ("a.json", b'[{"text": "a"}, "b"]', "row 2 is not a JSON object"),
        ("a.json", b'[{"text": "a"}, {"text": "b"}', "row 2 is followed by neither a comma"),
        ("a.json", b'[{"text": "a"}, {"text": "b', "row 2 is not valid JSON"),
        ("a.json", b'[{"text": "a"},]', "row 2 is not valid JSON"),
        ("a.json", b'{"data": [{"text": "a"}]}', "row 1 has no \"text\" field, only ['data']"),
        ("a.json", b'[{"text": "%s' % (b"a" * 99), "past the limit of 100 characters"),
        ("a.json", b"[" * 99_999, "row 1 is not valid JSON"),
        ("a.jsonl", rb'{"text": "\ud83d"}', "half of a character"),
        ("a.jsonl", b'{"text": "%s"}' % (b"a" * 99), "past the limit of 100 characters"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "cut short"),
        ("a.jsonl.zst", zstd.compress(LINES.encode())[:-9], "cut short"),
        ("a.txt.gz", b"never compressed", "not the .gz that its name says"),
        ("a.txt.zst", b"never compressed", "not the .zst that its name says"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n{'), "line 2 is not valid JSON"),
        ("a.jsonl", gzip.compress(LINES.encode()), "end its name with its format"),
        ("a.parquet", parquet(["a"], "body"), "no \"text\" field, only ['id', 'body']"),
        ("a.parquet", parquet(["a"] * 300 + [None]), 'row 301 has null as its "text"'),
        ("a.parquet", parquet([7]), 'row 1 has 7 as its "text"'),
        ("a.parquet", parquet(["a"])[:-9], "cut short"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.arrow", b"never Arrow", "not the .arrow that its name says"),
        ("a.csv", b"id;text\n1;a", "only ['id;text']"),
        ("a.csv", b'text\n"a\nb"\nc, d', "line 4 can't be read: it has 2 cells"),
        ("a.csv", b'text\n"a\nb', "line 2 can't be read"),
        ("a.tsv", b'text\n"Hello," she said', "line 2 can't be read"),
        ("a.csv", b"id, text\n1, a", "only ['id', ' text']"),
        ("a.csv", b"text,text\na,b", "two columns have the same name"),
        ("a.docx", b"PK\x03\x04\xff", "is a document with formatting"),
        ("a.tgz", b"\x1f\x8b\x08", "is an archive"),
        ("a.tar.gz", b"\x1f\x8b\x08", "is an archive"),
        ("a.7z", b"7z\xbc\xaf", "is an archive"),
        ("download", b"PK\x03\x04\xff", "If it is not text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setattr(DataFile, "LONGEST_ROW", 100)
    with pytest.raises(UsageError) as refusal:
        load(write(tmp_path / name, content))
    assert str(tmp_path / name) in str(refusal.value)
    assert cause in str(refusal.value)


def test_data_field_names_the_field_or_the_column(tmp_path, caplog):
    lines = write(tmp_path / "a.jsonl", '{"text": "one", "body": "two"}')
    assert [bytes(all_ids(load(lines, field=x))) for x in ("text", "body")] == [b"one", b"two"]
    table = write(tmp_path / "a.parquet", parquet(["two"], "body"))
    assert bytes(all_ids(load(table, field="body"))) == b"two"
    load(write(tmp_path / "a.txt", TEXT), field="body")
    assert "data.field=body has no effect" in caplog.text


@pytest.mark.parametrize(
    ("name", "package"), [("a.parquet", "pyarrow"), ("a.zst", "backports.zstd")]
)
def test_a_format_that_needs_the_extra_says_so(tmp_path, monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UsageError, match=rf"package {package}.*data extra: pip install"):
        load(write(tmp_path / name, b"x"))


def test_characters_that_the_tokenizer_drops_are_refused_unless_allowed(tmp_path, caplog):
    path, letters = write(tmp_path / "a.txt", "café да\n" * 100), save_letters(tmp_path)
    for _ in range(2):  # the second comes from the cache
        with pytest.raises(UsageError, match=r"(?s)no token for 300 char.*data\.drop_characters"):
            load(path, tokenizer=letters)
    assert all_ids(load(path, tokenizer=letters, drop_characters=True)) == [2, 0, 5] * 100
    assert "no token for 300 characters of" in caplog.text
    with pytest.raises(UsageError, match="no token for 2 characters"):
        load(write(path, "да"), tokenizer=letters)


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
