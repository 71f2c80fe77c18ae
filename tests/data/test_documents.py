"""`data.document_masks`: each format keeps the boundaries of its documents."""

import gzip

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch

from orthotrain import Batches, ModelConfig, UsageError, load_tokenizer
from orthotrain.data import tokenizing
from tests.data.corpora import load, rows, write
from tests.data.families import save_tokenizer

# Only a document's first character is an @, and line ends fall inside documents too.
TEXTS = [f"@{'the type' * (n % 4)}\nof {n}" + "\n" * (n % 3 == 0) for n in range(60)]


def save(folder, form, tokenizer):
    if form == "folder":
        for number, text in enumerate(TEXTS):
            write(folder / "a" / f"{number:02}.txt", text)
        return folder / "a"
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), folder / "a.parquet")
        return folder / "a.parquet"
    if form == "jsonl.gz":
        return write(folder / "a.jsonl.gz", gzip.compress(rows(*TEXTS).encode()))
    if form == "spelled":
        return write(folder / "a.txt", "<|endoftext|>".join(TEXTS))
    ids = [x for text in TEXTS for x in (*tokenizer.start, *tokenizer.encode(text), tokenizer.end)]
    for n, shard in enumerate(
        np.array_split(np.array(ids, np.uint16), 7 if form == "shards" else 1)
    ):
        write(folder / "a" / f"{n}.bin", shard.tobytes())
    return folder / "a"


def drawn(corpus):
    batches = Batches(corpus, ModelConfig(sequence_length=24), 4, 0)
    held_out = [x for source in corpus.val for x in batches.validation(None, source)]
    return [*map(batches.train, range(1, 20)), *held_out]


def assert_documents_open_at(opener, masked, plain):
    for batch, released in zip(drawn(masked), drawn(plain), strict=True):
        assert released.documents is None
        assert torch.equal(batch.tokens, released.tokens)
        assert torch.equal(batch.targets, released.targets)
        real = batch.targets[:, 1:] != -100
        assert torch.equal(
            batch.documents.diff()[real], (batch.tokens[:, 1:] == opener).long()[real]
        )
        assert (batch.documents.diff() >= 0).all()


@pytest.mark.parametrize(
    ("form", "family"),
    [
        *((form, x) for form in ("folder", "parquet", "jsonl.gz") for x in ("bytes", "gpt2")),
        *((form, "gpt2") for form in ("spelled", "bin", "shards")),
        *((form, "llama2") for form in ("jsonl.gz", "shards")),
    ],
)
def test_documents_change_where_one_opens_and_nothing_else_does(
    tmp_path, monkeypatch, form, family
):
    monkeypatch.setattr(tokenizing, "BATCH", 1000)
    name = "bytes" if family == "bytes" else save_tokenizer(family, tmp_path / "tokenizer")
    tokenizer = load_tokenizer(name)
    path = save(tmp_path, form, tokenizer)
    plain, masked = (load(path, tokenizer=name, document_masks=on) for on in (False, True))
    assert_documents_open_at(tokenizer.encode_prompt("@")[0], masked, plain)


def test_each_source_of_a_mixture_has_its_own_boundaries(tmp_path):
    paths = [write(tmp_path / f"{n}.jsonl", rows(*TEXTS[n:])) for n in (0, 5)]
    plain, masked = (load(paths, weights=[2, 1], document_masks=on) for on in (False, True))
    assert_documents_open_at(ord("@"), masked, plain)


def test_a_row_is_one_document_even_with_an_end_token_in_it(tmp_path):
    path = write(tmp_path / "a.jsonl", rows(*["one<|endoftext|>two"] * 9))
    corpus = load(path, tokenizer=save_tokenizer("gpt2", tmp_path), document_masks=True)
    assert len(corpus.parts[0].starts) == 9


def test_the_same_tokens_in_other_documents_are_another_corpus(tmp_path):
    paths = [write(tmp_path / f"{len(x)}.jsonl", rows(*x * 9)) for x in (["a", "b"], ["a\nb"])]
    for masks, different in (False, 1), (True, 2):
        assert len({load(path, document_masks=masks).fingerprint for path in paths}) == different


def test_damaged_boundaries_are_found_again(tmp_path):
    path, cache = write(tmp_path / "a.jsonl", rows(*TEXTS)), tmp_path / "cache"
    starts = load(path, document_masks=True, cache_dir=cache).parts[0].starts.tolist()
    for damage in lambda file: write(file, bytes(8 * len(starts))), lambda file: file.unlink():
        damage(next(cache.glob("*.starts")))
        assert load(path, document_masks=True, cache_dir=cache).parts[0].starts.tolist() == starts


def test_a_corpus_without_boundaries_is_said_or_refused(tmp_path, caplog):
    load(write(tmp_path / "a.jsonl", rows(*TEXTS)), document_masks=True)
    assert load(None, document_masks=True).has_documents
    assert "hides nothing" not in caplog.text
    load(write(tmp_path / "a.txt", "".join(TEXTS)), document_masks=True)
    assert "data.document_masks=true hides nothing in" in caplog.text
    np.save(tmp_path / "a.npy", np.arange(1000))
    with pytest.raises(UsageError, match=r"can't find the documents of .*a\.npy"):
        load(tmp_path / "a.npy", document_masks=True)
