import importlib
import os
from unittest import mock

import pytest
import torch
from hypothesis import settings

pytest_plugins = ["tests.registry.installing"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
settings.load_profile("seeded")

if not torch.cuda.is_available():
    # Triton chooses its interpreter when it is first imported, which torch.compile might do first.
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        importlib.import_module("triton.language")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def _token_cache(tmp_path_factory):
    os.environ["ORTHOTRAIN_CACHE"] = str(tmp_path_factory.mktemp("tokens"))


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("network") and "network" not in config.option.markexpr:
            item.add_marker(pytest.mark.skip(reason="downloads a model; run with -m network"))
