"""From `data.path` to batches of tokens."""

from orthotrain.data.batches import Batches
from orthotrain.data.corpus import Corpus, load_corpus
from orthotrain.data.tokenizer import Tokenizer, load_tokenizer

__all__ = ["Batches", "Corpus", "Tokenizer", "load_corpus", "load_tokenizer"]
