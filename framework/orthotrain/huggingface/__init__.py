"""Models and tokenizers, to and from Hugging Face's formats."""
