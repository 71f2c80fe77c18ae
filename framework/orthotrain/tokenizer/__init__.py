"""Text to token ids and back."""

from orthotrain.tokenizer.base import BREAK, Span, Tokenizer, Tokens
from orthotrain.tokenizer.builtin import ByteTokenizer, IdTokenizer
from orthotrain.tokenizer.loading import load_tokenizer

__all__ = ["BREAK", "ByteTokenizer", "IdTokenizer", "Span", "Tokenizer", "Tokens", "load_tokenizer"]
