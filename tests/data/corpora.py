import json
from pathlib import Path

import numpy as np

from orthotrain import DataConfig, load_corpus

TEXT = "Où est le café?\nIt is here.\n\n" * 40


def load(path, **settings):
    named = {k: str(v) if isinstance(v, Path) else v for k, v in settings.items()}
    return load_corpus(DataConfig(path=path, **named))


def train_ids(corpus, source=0):
    return np.asarray(corpus.train[source].tokens).tolist()


def val_ids(corpus, source=0):
    return np.asarray(corpus.val[source].tokens).tolist()


def all_ids(corpus):
    return train_ids(corpus) + val_ids(corpus)


def rows(*texts, field="text"):
    return "".join(json.dumps({"id": 1, field: text}) + "\n" for text in texts)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else bytes(content))
    return path
