"""What can be gated: an op, our decoder, or any module."""
