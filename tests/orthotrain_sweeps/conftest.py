from tests.training.saboteur import installed  # noqa: F401
