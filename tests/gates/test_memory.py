"""Triton kernels that leave their tensors. Without a GPU they run in the interpreter."""

import os
from unittest import mock

import pytest
import torch

from orthotrain import Call, gate_function

triton = pytest.importorskip("triton")
tl = triton.language
ON_CPU = not torch.cuda.device_count()
pytestmark = [] if ON_CPU else [pytest.mark.gpu]

with mock.patch.dict(os.environ, {"TRITON_INTERPRET": "1"} if ON_CPU else {}):

    @triton.jit
    def doubling(source, out, loaded, stored, block: tl.constexpr):
        at = tl.program_id(0) * block + tl.arange(0, block)
        tl.store(out + at, 2 * tl.load(source + at, mask=at < loaded), mask=at < stored)

    @triton.jit
    def largest(source, out, loaded, block: tl.constexpr):
        at = tl.arange(0, block)
        tl.store(out, tl.max(tl.load(source + at, mask=at < loaded, other=-1e30)))


@pytest.fixture(autouse=True)
def interpreting(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(ON_CPU)))


def gate(more_loaded=0, more_stored=0, block=256, **settings):
    def double(x):
        x, out, size = x.contiguous(), torch.empty(x.shape, device=x.device), x.numel()
        doubling[(size // block + 1,)](x, out, size + more_loaded, size + more_stored, block)
        return out

    return gate_function(
        double, lambda x: 2 * x, lambda draw: Call(draw.normal(67)), precision="fp32", **settings
    )


def test_a_kernel_that_stays_inside_passes():
    report = gate()
    assert not report.failed, report.explain()
    assert "67-as-4099" in {x.check.label for x in report.results if x.status == "passed"}


def test_a_store_one_past_the_output_fails():
    report = gate(more_stored=1, level="brief")
    others = {x.check.label for x in report.results if x.status != "failed"}
    assert others <= {"given.overflowed", "given.other-gpu"}
    assert ("1 past out" if ON_CPU else "past a tensor") in report.explain()


def test_an_unwritten_value_fails():
    report = gate(more_stored=-1, case="given")
    assert "output: error nan" in report.explain()


@pytest.mark.parametrize("more", [0, 1])
def test_a_load_past_the_input_fails_even_where_a_maximum_drops_nan(more):
    def maximum(x):
        out = x.new_empty(())
        largest[(1,)](x, out, len(x) + more, 128)
        return out

    settings = {"precision": "fp32", "case": "given.repeated"}
    report = gate_function(maximum, torch.amax, lambda draw: Call(draw.normal(67)), **settings)
    assert (report.passed, report.failed) == (1 - more, more)


@pytest.mark.skipif(not ON_CPU, reason="only the interpreter sees a load whose value is dropped")
def test_a_load_past_the_input_fails():
    report = gate(more_loaded=49, case="given")
    assert "doubling loads outside its tensors: 49 past source" in report.explain()


@pytest.mark.skipif(not ON_CPU, reason="it is about the interpreter's speed")
def test_a_size_that_is_slow_to_interpret_is_listed():
    assert "slow" in gate(block=4, case="67-as-[14][02]9*").not_checked["67-as-4099"]
