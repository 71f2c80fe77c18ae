"""Corpora that the release read in another way than today, and one that it read alike.

With commit 34c9cdc installed, `python -m tests.release.corpora` prints `recorded/corpora.json`.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from orthotrain import DataConfig
from orthotrain.data import load_corpus

TEXT = "".join(f"{n} times {n} makes {n * n}.\n" for n in range(40))


def write_corpora(folder):
    """The `data` settings of each, with a tokenizer saved as in a checkpoint of the release."""
    header = np.array([20240520, 1, 300, *[0] * 253], "<i4")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    marks = [
        {"id": n, "content": x, "special": True, **flags} for n, x in enumerate(["<s>", "</s>"])
    ]
    vocab = {x: n for n, x in enumerate(["<s>", "</s>", *sorted(set(TEXT))])}
    model = {"type": "BPE", "vocab": vocab, "merges": []}
    files = {
        "plain.txt": TEXT,
        "split/train.jsonl": json.dumps({"text": TEXT}),
        "split/val.jsonl": json.dumps({"text": TEXT[::-1]}),
        "table.csv": TEXT.replace(" ", ","),
        "header.bin": header.tobytes() + np.arange(300, dtype="<u2").tobytes(),
        "narrow.bin": TEXT[:400],
        "marked.jsonl": 9 * (json.dumps({"text": "<s>2 times 2</s>"}) + "\n"),
        "checkpoint/checkpoint.json": "{}",
        "checkpoint/tokenizer.json": json.dumps({"added_tokens": marks, "model": model}),
        # Transformers would add this pad token, and so give another id to each "times".
        "checkpoint/tokenizer_config.json": json.dumps({"eos_token": "</s>", "pad_token": "times"}),
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    tokenizers = {"marked.jsonl": str(folder / "checkpoint")}
    names = "plain.txt", "split", "table.csv", "header.bin", "narrow.bin", "marked.jsonl"
    return {
        name: DataConfig(
            path=str(folder / name),
            tokenizer=tokenizers.get(name, "bytes"),
            cache_dir=str(folder / "cache"),
        )
        for name in names
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        corpora = {name: load_corpus(one) for name, one in write_corpora(Path(scratch)).items()}
        found = {
            name: [one.fingerprint, len(one.train), one.vocab_size] for name, one in corpora.items()
        }
    print(json.dumps(found, indent=2))
