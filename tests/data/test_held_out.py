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
        ("book.txt", "val.txt", "test.txt"),
        ("Train.txt", "Valid.txt", "README.md"),
        ("data.jsonl", "dev.jsonl", "Test.jsonl"),
        ("sft_train.jsonl", "sft_dev.jsonl", "sft_eval.jsonl"),
        ("a.txt", "validation/b.txt", None),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("corpus.train", "corpus.dev", "corpus.test"),
        ("en/train/a.txt", "en/val/b.txt", "en/test/c.txt"),
        ("TinyStories-train.txt", "TinyStories-valid.txt", None),
        ("trainset.jsonl", "valset.jsonl", "testset.jsonl"),
        ("train.jsonl", "heldout.jsonl", "README.md"),
        ("train.jsonl", "val.jsonl", "prepare.py"),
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
    "names",
    [
        "Train_station.txt Val_Kilmer.txt Zebra.txt",
        "interval.txt latest.jsonl value.jsonl",
        "eval.py model.py test_a.py train.py",
    ],
)
def test_files_that_only_sound_held_out_are_read_with_the_rest(tmp_path, names):
    for name in names.split():
        save(tmp_path, name, f"{name}\n")
    train, val = texts(load(tmp_path))
    assert ((train + val).split(), len(train)) == (names.split(), len(train + val) * 9 // 10)


@pytest.mark.parametrize(
    "names",
    [
        "web_dev_train.jsonl web_dev_val.jsonl",
        "cooking.jsonl web_dev.jsonl",
        "data.jsonl Data_Test.jsonl",
        "book.txt book_val.txt",
        "book.txt Test_set.txt",
        "train_station.txt val_kilmer.txt zebra.txt",
        "Validation.txt Zebra.txt",
        "all.jsonl train.jsonl val.jsonl",
        "a.md src/validation/a.py",
        "train/a.jsonl train/val.jsonl",
    ],
)
def test_names_that_could_mean_either_are_refused_unless_told_to_mean_nothing(tmp_path, names):
    for name in names.split():
        save(tmp_path, name, f"{name}\n")
    with pytest.raises(UsageError, match="don't say clearly what is held out"):
        load(tmp_path)
    assert sorted("".join(texts(load(tmp_path, splits_by_name=False))).split()) == sorted(
        names.split()
    )


@pytest.mark.parametrize(
    ("name", "other", "text"),
    [
        ("data.jsonl", "test.jsonl", "a test"),
        ("x.jsonl", "x.jsonl.gz", "0123456789"),
        ("book.txt", "book (1).txt", "0123456789"),
        ("book.txt", "book.txt~", "a draft"),
        ("book.txt", "#book.txt#", "a draft"),
        ("book.txt", "book.bak", "a draft"),
        ("x.jsonl", "x.jsonl.orig", "a draft"),
    ],
)
def test_a_test_set_a_copy_or_a_backup_is_left_out(tmp_path, name, other, text):
    save(tmp_path, name, "0123456789")
    save(tmp_path, other, text)
    assert texts(load(tmp_path)) == ("012345678", "9")


@pytest.mark.parametrize("other", ["x.jsonl.gz", "x.parquet"])
def test_one_name_in_two_formats_is_refused_unless_the_bytes_are_the_same(tmp_path, other):
    save(tmp_path, "x.jsonl", "a text")
    save(tmp_path, other, "a text, edited")
    with pytest.raises(UsageError, match=rf"x\.jsonl and .*{other} seem to be the same data"):
        load(tmp_path)


def test_a_copy_of_what_is_held_out_is_never_trained_on(tmp_path):
    save(tmp_path, "book.txt", "learn this")
    mine, _ = (save(tmp_path, name, "held out") for name in ("mine.jsonl", "mine.jsonl.gz"))
    assert texts(load(tmp_path, val_path=mine)) == ("learn this", "held out")
    mine.rename(tmp_path / "val.jsonl")
    (tmp_path / "mine.jsonl.gz").unlink()
    save(tmp_path, "other.jsonl", "held out")
    assert texts(load(tmp_path)) == ("learn this", "held out")


def test_data_val_path_is_held_out_and_all_the_rest_is_trained_on(tmp_path):
    book, mine = save(tmp_path, "book.txt", "learn this"), save(tmp_path, "mine.jsonl", "held out")
    save(tmp_path, "val.txt", "neither")
    for path in book, tmp_path:  # the second has data.val_path inside it
        assert texts(load(path, val_path=mine)) == ("learn this", "held out")
    assert (
        load(book, val_path=mine).fingerprint
        != load(book, val_path=tmp_path / "val.txt").fingerprint
    )

    with pytest.raises(UsageError, match=r"book\.txt leaves nothing to train on: all of it is"):
        load(book, val_path=book)
    with pytest.raises(UsageError, match=r"data\.val_path=.*absent doesn't exist"):
        load(book, val_path=tmp_path / "absent")
    book.rename(tmp_path / "train.txt")
    mine.unlink()
    assert texts(load(tmp_path / "train.txt", val_path=tmp_path)) == ("learn this", "neither")
