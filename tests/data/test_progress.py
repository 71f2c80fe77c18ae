"""A long pass over a corpus says how far it has come."""

import logging

import pytest

from orthotrain.system import terminal
from tests.data.corpora import load, write


@pytest.mark.parametrize(
    ("name", "content", "title"),
    [
        ("a.txt", b"some text\n" * 300_000, "Tokenizing a.txt"),
        ("a.jsonl", b'{"text": "%s"}\n' % (b"a" * 9987) * 300, "Tokenizing a.jsonl"),
        ("a.bin", bytes(range(250)) * 12_000, "Checking token ids"),
    ],
    ids=["text", "rows", "tokens"],
)
def test_progress_is_logged_up_to_the_whole_size(
    tmp_path, monkeypatch, caplog, name, content, title
):
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_BYTE_COUNTS", 0)
    with caplog.at_level(logging.INFO, "orthotrain"):
        load(write(tmp_path / name, content))
    assert [line for line in caplog.messages if line.startswith(title)][-1] == f"{title}: 3 of 3 MB"
