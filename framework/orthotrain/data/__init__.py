"""From `data.path` to batches of tokens."""

from orthotrain.data.batches import Batches
from orthotrain.data.corpus import Corpus
from orthotrain.data.sources import load_corpus, load_held_out

__all__ = ["Batches", "Corpus", "load_corpus", "load_held_out"]
