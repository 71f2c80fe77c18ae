"""The gates of any `nn.Module`, and of another library's step."""
