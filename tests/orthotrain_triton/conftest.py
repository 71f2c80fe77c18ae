"""These tests run the real kernels: on the GPU if there is one, else in Triton's interpreter."""

import pytest
import torch

import orthotrain


@pytest.fixture(autouse=True)
def device(monkeypatch):
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return torch.device("cpu")


@pytest.fixture
def registry(device):
    return orthotrain.Registry()


@pytest.fixture
def kernel(registry):
    def find(op):
        name = "flash" if op == "attention" else "fused"
        return orthotrain.implementation(op, name, registry=registry)

    return find
