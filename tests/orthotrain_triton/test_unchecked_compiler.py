"""Which compilers get Hopper's own kernels, and what a run says under the others."""

import importlib

import pytest
import torch

from orthotrain.logs import logging_to

CHECKED, UNCHECKED = ("3.6.0", "12.8"), ("3.9.0", "12.9")


@pytest.mark.parametrize(
    ("card", "dtype", "compiler", "used", "messages"),
    [
        (90, torch.bfloat16, CHECKED, True, 0),
        (90, torch.bfloat16, UNCHECKED, False, 1),
        (90, torch.bfloat16, ("3.6.0", "12.9"), False, 1),
        # Another compiler would not help these two.
        (90, torch.float32, UNCHECKED, False, 0),
        (80, torch.bfloat16, UNCHECKED, False, 0),
    ],
)
def test_a_run_says_once_when_only_its_compiler_rules_them_out(
    card, dtype, compiler, used, messages, monkeypatch, tmp_path, capsys
):
    hopper = importlib.import_module("orthotrain_triton.hopper")
    hopper._say_once_that_they_are_unused.cache_clear()
    monkeypatch.setattr(hopper, "capability", lambda beside: card)
    monkeypatch.setattr(hopper, "_compiler", lambda: compiler)
    with logging_to(tmp_path / "train.log"):
        answers = [hopper.suits_gluon(torch.empty(4, 64, dtype=dtype)) for _ in range(3)]
    assert answers == [used] * 3
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == messages
    for line in lines:
        assert "which need Triton 3.6.0 with ptxas 12.8 or " in line
        assert line.endswith(f"This is Triton {compiler[0]} with ptxas {compiler[1]}.")
