"""Any `nn.Module`, under switches that know nothing of its insides."""
