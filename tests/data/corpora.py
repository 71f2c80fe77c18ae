import numpy as np

from orthotrain import DataConfig
from orthotrain.data import load_corpus

TEXT = "Où est le café?\nIt is here.\n\n" * 40


def load(path, **settings):
    return load_corpus(DataConfig(path=str(path), **{k: str(v) for k, v in settings.items()}))


def all_ids(corpus):
    return np.concatenate([corpus.train, corpus.val]).tolist()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else bytes(content))
    return path
