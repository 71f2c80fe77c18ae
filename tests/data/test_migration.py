"""A run that release 0.2.0 began keeps its files, its split and its shares.

With commit ec5d9a0 installed, `python -m tests.data.test_migration` prints what is recorded.
"""

import gzip
import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from orthotrain import DataConfig, ModelConfig, UsageError
from orthotrain.data import Batches, load_corpus
from tests.data.chats import save_chat_tokenizer, turns, write_rows
from tests.data.corpora import rows, write

RECORDED = {
    "data.jsonl test.jsonl": ("2-25c84ca5", "4bf57d5b", 2.0),
    "x.jsonl x.jsonl.gz": ("2-eb7ee272", "046c5b35", 2.0),
    "book.txt book.txt~": ("2-08df37a4", "a31ec84d", 2.0),
    "Train_station.txt Val_Kilmer.txt Zebra.txt": ("2-2c652a25", "78f30291", 2.0),
    "cooking.jsonl web_dev_train.jsonl train.jsonl": ("2-55224938", "10cde68b", 2.0),
    "train.jsonl eval.jsonl": ("2-1de1c970", "3ff7d38e", 2.0),
    "README.md a.jsonl": ("2-ede8edf4", "a0869b70", 2.0),
    "a.npy": ("2-492173fb", "1d51eeb0", 2.0),
    "short.jsonl + long.jsonl": ("2-9742d6e0", "1d3f1df5", 4.352941176470588),
}


def save(file):
    text = f"{file.name} has some words.\n" * 9
    if file.suffix == ".npy":  # with a second array after the first
        np.save(file, np.array(list(text.encode())))
        return write(file, file.read_bytes() * 2)
    if file.stem in ("short", "long"):
        sizes = [5] * 30 if file.stem == "short" else [5, 50, 50] * 10
        pairs = [{"prompt": file.stem, "completion": "x" * size} for size in sizes]
        return write(file, "\n".join(map(json.dumps, pairs)))
    content = (rows(text) if ".jsonl" in file.name else text).encode()
    return write(file, gzip.compress(content) if file.suffix == ".gz" else content)


def observe(folder, names, resuming=None):
    """The corpus's fingerprint, a digest of its first batch, and a mean of losses."""
    files = [save(folder / name) for name in names.replace("+", "").split()]
    config = DataConfig(path=files if "+" in names else folder, cache_dir=str(folder / ".cache"))
    corpus = load_corpus(config, resuming=resuming)
    tokens = Batches(corpus, ModelConfig(sequence_length=16), 64, 0).train(1).tokens
    loss = corpus.mean_loss([2.0, 5.0][: len(corpus.val)])
    return corpus.fingerprint[:10], hashlib.sha256(tokens.numpy()).hexdigest()[:8], loss


@pytest.mark.parametrize("names", RECORDED)
def test_a_stored_run_reads_its_corpus_as_it_did_and_a_new_one_does_not(tmp_path, names):
    assert observe(tmp_path, names, resuming=RECORDED[names][0]) == RECORDED[names]
    try:
        today = observe(tmp_path, names)[1:]
    except UsageError:
        today = None
    assert today != RECORDED[names][1:]


# For each way to write a message: the fingerprint of `observe_chat`.
RECORDED_CHATS = {
    "{{ m.role }}: {{ m.content }}\n\n": "2-0d693b10",
    "{{ m.role }}: {{ m.content }} END\n": "2-4eac1c78",
    "{{ '<|start|>' if m.role == 'user' else '<|pause|>' }}{{ m.content }}": "2-3773bfc0",
    "<|start|>{{ m.content }}<|pause|>.<|stop|>": "2-46eb057d",
    "<|start|>{{ m.content }}{{ m.extra | tojson if m.extra }}<|stop|>": "2-0d93e7f4",
}


def observe_chat(folder, message, resuming=None):
    path = write_rows(folder / "a.jsonl", [turns("a", "b ", "c", "d")] * 2)
    if "extra" in message:  # of Arrow's JSON type
        columns = [["user", "assistant"] * 2, list("abcd"), pa.array(['{"a":1}'] * 4, pa.json_())]
        messages = pa.StructArray.from_arrays(columns, ["role", "content", "extra"])
        table = pa.table({"messages": pa.ListArray.from_arrays([0, 2, 4], messages)})
        parquet.write_table(table, path := folder / "a.parquet")
    template = "{% for m in messages %}" + message + "{% endfor %}"
    tokenizer = save_chat_tokenizer(folder / "tokenizer", template)
    config = DataConfig(path=path, tokenizer=str(tokenizer), cache_dir=str(folder / ".cache"))
    return load_corpus(config, resuming=resuming).fingerprint[:10]


@pytest.mark.parametrize("message", RECORDED_CHATS)
def test_a_stored_chat_run_gets_its_tokens_again_with_an_empty_cache(tmp_path, message):
    assert observe_chat(tmp_path, message, RECORDED_CHATS[message]) == RECORDED_CHATS[message]


def test_a_stored_run_packs_long_conversations_token_by_token(tmp_path):
    answers = [{"prompt": "a", "completion": "b" * (size - 2)} for size in (4097, 4095, 99)]
    config = DataConfig(path=write_rows(tmp_path / "a.jsonl", answers), cache_dir=str(tmp_path))
    for resuming, documents in ("2-", 2), (None, 1):
        corpus = load_corpus(config, resuming=resuming)
        assert corpus.train[0].examples.sizes.tolist() == [4097, 4095]
        batch = Batches(corpus, ModelConfig(sequence_length=8192), 1, 0).train(1)
        assert (batch.targets >= 0).sum() // 4000 == documents


if __name__ == "__main__":
    for message in RECORDED_CHATS:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{message!r}: {observe_chat(Path(scratch), message)!r},")
    for names in RECORDED:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{names!r}: {observe(Path(scratch), names)},")
