"""What can be gated: an op, our decoder, any module, or the op calls of a real run."""
