"""A run that release 0.1.0 began goes on with the ids that it had."""

import pytest

from orthotrain import UsageError, load_corpus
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
