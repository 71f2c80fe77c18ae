import importlib
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import orthotrain
from orthotrain import DropoutKey
from orthotrain.registry import default_registry

PROJECT = Path(__file__).parents[2] / "plugins" / "orthotrain-cuda"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    path, source = (
        tmp_path_factory.mktemp("header") / "masks",
        Path(__file__).with_name("masks.cpp"),
    )
    include = PROJECT / "orthotrain_cuda" / "include"
    subprocess.run(["c++", "-std=c++17", f"-I{include}", source, "-o", path], check=True)
    return path


@pytest.mark.parametrize("p", [0.0, 0.1, 0.5, 1.0])
@pytest.mark.parametrize(
    "key",
    [
        DropoutKey(0),
        DropoutKey(7 << 40 | 5, 9, 3, 2),
        DropoutKey(2**64 - 1, 2**32 - 1, 2**15 - 1, 2**32 - 2),
    ],
)
def test_the_header_draws_the_contracts_masks(program, key, p):
    arguments = [*key.tensor("cpu").tolist(), key.site, orthotrain.drop_threshold(p)]
    printed = subprocess.check_output([program, *map(str, arguments)], text=True)
    corner = {"first_query": 2_000_000, "first_key": 1_000_005}
    plain = orthotrain.keep_mask((2, 3, 70), p=p, key=key)
    attention = orthotrain.attention_keep_mask((2, 3, 2, 70), p=p, key=key, **corner)
    assert [
        bit == "1" for bit in printed
    ] == plain.flatten().tolist() + attention.flatten().tolist()


@pytest.fixture
def building(site, monkeypatch, tmp_path):
    """The plugin's module for building, installed, with nothing built."""
    monkeypatch.setenv("ORTHOTRAIN_CACHE", str(tmp_path / "cache"))
    site.pip_install(PROJECT)
    return importlib.import_module("orthotrain_cuda.building")


def test_it_declines_where_it_cannot_build_and_builds_once(building, monkeypatch, tmp_path):
    gpu = orthotrain.Request(torch.device("cuda"), torch.bfloat16)
    reasons = default_registry().find("dropout", "cuda", gpu.device).reasons
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert reasons(gpu) == ["there is no GPU here"]

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert "nvcc isn't in CUDA_HOME" in reasons(gpu)[0]

    monkeypatch.delenv("CUDA_HOME")
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    with pytest.raises(building.BuildError, match=r"nvcc failed.*sm_10"):
        building.library((1, 0))
    assert building.library((9, 0)).orthotrain_dropout
    building.library.cache_clear()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert reasons(gpu) == []


@pytest.mark.gpu
def test_the_kernel_passes_its_gates(building):
    config = orthotrain.Config(ops={"dropout": "cuda"})
    orthotrain.run_gates(config, orthotrain.GateConfig(op="dropout", workers=0)).raise_if_failed()
    x, key = torch.randn(3, 64, device="cuda", requires_grad=True), DropoutKey(1).tensor("cuda")
    torch.library.opcheck(torch.ops.orthotrain_cuda.dropout.default, (x, key, 2, 0.5))
