import errno
import gzip
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from orthotrain import UsageError
from orthotrain.data import cache, reader
from tests.data.corpora import TEXT, all_ids, load, write
from tests.data.families import save_tokenizer, trained


@pytest.fixture
def passes():
    """Counts the times that a source is tokenized."""
    with mock.patch.object(reader, "byte_progress", wraps=reader.byte_progress) as spy:
        yield spy


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTHOTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("hashed_up_to", [cache.HASHED_UP_TO, 0], ids=["small", "large"])
def test_a_source_is_tokenized_once_until_it_changes(
    tmp_path, folder, passes, monkeypatch, hashed_up_to
):
    monkeypatch.setattr(cache, "HASHED_UP_TO", hashed_up_to)
    path = write(tmp_path / "text" / "a.txt", TEXT)
    first, again = load(path.parent), load(path.parent)
    assert (passes.call_count, again.fingerprint) == (1, first.fingerprint)
    assert isinstance(again.train[0].tokens, np.memmap)

    edited, before = TEXT.replace("here", "gone"), path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # until the clock has ticked
        os.utime(write(path, edited), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert bytes(all_ids(load(path.parent))) == edited.encode()
    write(path.parent / "b.txt", "more")
    assert bytes(all_ids(load(path.parent))) == edited.encode() + b"more"

    assert bytes(all_ids(first)) == TEXT.encode(), "a running job keeps the tokens that it mapped"
    assert len(list(folder.glob("*.tokens"))) == 1


def test_another_tokenizer_or_encoding_is_not_served_from_the_cache(tmp_path):
    path = write(tmp_path / "a.txt", TEXT)
    for family in "gpt2", "llama3":  # saved under one name
        loaded = load(path, tokenizer=save_tokenizer(family, tmp_path))
        assert all_ids(loaded) == trained(family).encode(TEXT).ids
    assert load(path).fingerprint != load(path, encoding="latin-1").fingerprint


def test_parallel_jobs_share_one_pass(tmp_path, passes):
    path = write(tmp_path / "a.txt", TEXT * 5000)
    with ThreadPoolExecutor(4) as pool:
        corpora = list(pool.map(load, [path] * 4))
    assert passes.call_count == 1
    assert all(bytes(one.parts[0].tokens) == path.read_bytes() for one in corpora)


@pytest.mark.parametrize("damaged", ["*.tokens", "*.json"])
def test_a_damaged_entry_is_made_again(tmp_path, folder, damaged):
    path = write(tmp_path / "a.txt", TEXT)
    load(path)
    os.truncate(next(folder.glob(damaged)), 10)
    assert bytes(all_ids(load(path))) == TEXT.encode()


@pytest.mark.parametrize("hashed_up_to", [cache.HASHED_UP_TO, 0], ids=["small", "large"])
def test_tokens_that_were_overwritten_are_noticed(
    tmp_path, folder, passes, monkeypatch, hashed_up_to
):
    monkeypatch.setattr(cache, "HASHED_UP_TO", hashed_up_to)
    load(path := write(tmp_path / "a.txt", TEXT))
    os.utime(tokens := next(folder.glob("*.tokens")), (1, 1))
    assert (bytes(all_ids(load(path))), passes.call_count) == (TEXT.encode(), 1)
    with tokens.open("r+b") as stream:
        stream.write(bytes(100))
    assert (bytes(all_ids(load(path))), passes.call_count) == (TEXT.encode(), 2)


def test_a_failed_pass_leaves_nothing_that_could_pass_for_the_corpus(tmp_path, folder):
    path = write(tmp_path / "a.txt", TEXT.encode() * 2000 + b"\xff")
    for _ in range(2):
        with pytest.raises(UsageError, match=r"data\.encoding"):
            load(path)
    assert {file.suffix for file in folder.iterdir()} <= {".lock"}


def test_a_full_cache_serves_though_it_is_read_only(tmp_path, folder, passes, monkeypatch):
    """Root ignores permissions, so the file system's refusal is mocked."""
    path = write(tmp_path / "a.txt", TEXT)
    first = load(path)
    before = {file: file.stat().st_mtime_ns for file in folder.iterdir()}
    lock = mock.Mock(**{"acquire.side_effect": OSError(errno.EROFS, "Read-only file system")})
    monkeypatch.setattr(cache, "lock_on", lambda path: lock)
    assert (load(path).fingerprint, passes.call_count) == (first.fingerprint, 1)
    assert {file: file.stat().st_mtime_ns for file in folder.iterdir()} == before
    with pytest.raises(UsageError, match="Read-only file system"):
        load(write(tmp_path / "b.txt", TEXT))


def test_a_cache_that_cannot_be_written_names_the_setting(tmp_path):
    path = write(tmp_path / "a.txt", TEXT)
    with pytest.raises(UsageError, match=r"data\.cache_dir"):
        load(path, cache_dir=path / "cache")


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_the_heap_does_not_grow_with_the_source(tmp_path, name):
    peaks = []
    for megabytes in 10, 40:
        text = b"some text\n" * (megabytes * 100_000)
        path = write(tmp_path / name, gzip.compress(text, 0) if name.endswith("gz") else text)
        tracemalloc.start()
        load(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 5e6
