"""A run that the release began goes on with the ids that it had, and finds its token cache."""

import hashlib
import json
from pathlib import Path
from unittest import mock

import pytest

from orthotrain import UsageError, load_tokenizer
from orthotrain.data import load_corpus, reading
from tests.release.corpora import write_corpora
from tests.release.observing import recorded

RELEASED = recorded("corpora")


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_run_reads_its_corpus_as_it_did(name, tmp_path):
    config, (fingerprint, _, _) = write_corpora(tmp_path)[name], RELEASED[name]
    corpus = load_corpus(config, resuming=fingerprint)
    assert [corpus.fingerprint, len(corpus.train[0].tokens), corpus.vocab_size] == RELEASED[name]

    # A new run shares the cache with it, and is not served those ids.
    if name in ("table.csv", "narrow.bin"):
        with pytest.raises(UsageError, match=name):
            load_corpus(config)
    else:
        is_same = load_corpus(config).parts[0].summary.digest == corpus.parts[0].summary.digest
        assert is_same == (name == "plain.txt")


def test_a_released_cache_entry_is_used(tmp_path):
    """The entry is written here as the release wrote it."""

    def digest(value):
        return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()

    config = write_corpora(tmp_path)["plain.txt"]
    text, cache = Path(config.path).read_bytes(), Path(config.cache_dir)
    content = hashlib.sha256(text).hexdigest()
    recipe = "utf-8", load_tokenizer("bytes").definition(), None
    name = digest([2, str(Path(config.path).resolve()), recipe])[:32]
    record = {"state": [digest([["."], [content]]), len(text)], "summary": [max(text), content]}
    cache.mkdir()
    (cache / f"{name}.tokens").write_bytes(text)
    (cache / f"{name}.json").write_text(json.dumps(record))
    with mock.patch.object(reading, "tokenize", side_effect=AssertionError("tokenized again")):
        assert bytes(load_corpus(config).parts[0].tokens) == text
