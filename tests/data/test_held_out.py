import gzip

import pytest

from orthotrain import UsageError
from tests.data.corpora import load, rows, train_ids, val_ids, write
from tests.data.test_text import parquet


def save(folder, name, text):
    content = rows(text).encode() if ".json" in name else text.encode()
    content = parquet([text]) if name.endswith(".parquet") else content
    return write(folder / name, gzip.compress(content) if name.endswith(".gz") else content)


def texts(corpus):
    return bytes(train_ids(corpus)).decode(), bytes(val_ids(corpus)).decode()


@pytest.mark.parametrize(
    ("train", "val", "left_out"),
    [
        ("train.jsonl", "val.jsonl", "test.jsonl"),
        ("book.txt", "Valid.txt", None),
        ("a.txt", "validation/b.txt", None),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("corpus.train", "corpus.dev", "corpus.test"),
        ("en/train/a.txt", "en/val/b.txt", "en/test/c.txt"),
        ("TinyStories-train.txt", "TinyStories-valid.txt", None),
        ("data.jsonl", "data_val.jsonl", None),
        ("alpaca.json", "alpaca_val.json", None),
        ("trainset.jsonl", "valset.jsonl", "testset.jsonl"),
        ("train.jsonl", "heldout.jsonl", "README.md"),
        ("train.jsonl", "more/val.txt", "dataset_info.json"),
        ("my_train.txt", "val_data.txt", None),
        ("c4-train.00000-of-01024.json.gz", "c4-validation.00000-of-00008.json.gz", None),
        ("data/train-00000-of-00001-ab.parquet", "data/validation-0-cd.parquet", "README.md"),
    ],
)
def test_a_folder_s_val_files_are_held_out_in_any_format(tmp_path, train, val, left_out):
    for name, text in {train: "learn this", val: "held out", left_out: "neither"}.items():
        if name:
            save(tmp_path, name, text)
    assert texts(load(tmp_path)) == ("learn this", "held out")


@pytest.mark.parametrize(
    "name",
    [
        "form-validation.md",
        "src/validation/a.py",
        "interval.txt",
        "eval.py",
        "test_a.txt",
        "value.jsonl",
    ],
)
def test_a_file_that_only_sounds_held_out_is_read_with_the_rest(tmp_path, name):
    save(tmp_path, "train.txt", "a" * 9)
    save(tmp_path, name, "b" * 10)
    assert sorted("".join(texts(load(tmp_path)))) == sorted("a" * 9 + "\n" + "b" * 10)


def test_a_file_that_may_be_meant_for_validation_is_not_trained_on_in_silence(tmp_path, caplog):
    save(tmp_path, "book.txt", "a" * 9)
    load(tmp_path)
    assert "data.val_path" not in caplog.text
    save(tmp_path, "book_val.txt", "b" * 9)
    load(tmp_path)
    assert "book_val.txt is trained on" in caplog.text


def test_data_val_path_is_held_out_and_all_the_rest_is_trained_on(tmp_path):
    book, mine = save(tmp_path, "book.txt", "learn this"), save(tmp_path, "mine.jsonl", "held out")
    save(tmp_path, "val.txt", "neither")
    for path in book, tmp_path:  # the second has data.val_path inside it
        assert texts(load(path, val_path=mine)) == ("learn this", "held out")
    assert (
        load(book, val_path=mine).fingerprint
        != load(book, val_path=tmp_path / "val.txt").fingerprint
    )

    with pytest.raises(UsageError, match=r"leaves nothing to train on: .*book\.txt is held out"):
        load(book, val_path=book)
    with pytest.raises(UsageError, match=r"data\.val_path=.*absent doesn't exist"):
        load(book, val_path=tmp_path / "absent")
    book.rename(tmp_path / "train.txt")
    assert texts(load(tmp_path / "train.txt", val_path=tmp_path)) == ("learn this", "neither")
