"""`orthotrain record` and `orthotrain compare`: the first steps of any PyTorch program."""
