"""Text to token ids and back."""

from orthotrain.tokenizer.base import ChatTemplate, Tokenizer, Tokens
from orthotrain.tokenizer.builtin import ByteTokenizer, IdTokenizer
from orthotrain.tokenizer.loading import load_tokenizer

__all__ = ["ByteTokenizer", "ChatTemplate", "IdTokenizer", "Tokenizer", "Tokens", "load_tokenizer"]
