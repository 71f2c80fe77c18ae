import ctypes
import threading
import time

import pytest
import torch

from orthotrain import Call, RunFailed, bench_function

QUICK = {"device": "cpu", "precision": "fp32", "level": "brief", "compiled": False}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make(draw):
    return Call(draw.activation(9, 33))


def bench(function, reference=torch.sin, **settings):
    settings = QUICK | settings
    return bench_function(function, reference, make, **settings)


def here(function):
    """A lock can't be pickled, so this runs in the tests' own process, which is quicker."""
    lock = threading.Lock()

    def call(x):
        with lock:
            return function(x)

    return call


def test_a_sound_function_gets_a_speed():
    def slow(x):
        time.sleep(0.005)
        return x.sin()

    result = bench(slow)
    assert (result.passed, result.backward, result.notes) == (True, True, ())
    assert result.ms > 5 > result.eager_ms
    assert result.speedup == result.eager_ms / result.ms


@pytest.mark.slow
def test_the_reference_is_also_timed_compiled():
    result = bench(here(torch.sin), compiled=True)
    assert result.compiled_ms > 0, result
    assert "ran in this process" in str(result)


def test_a_function_that_fails_the_gate_has_no_speed():
    result = bench(here(lambda x: x.sin() * 1.001))
    assert (result.passed, result.ms, result.speedup) == (False, None, None)
    with pytest.raises(RunFailed, match="output: error"):
        result.raise_if_failed()


def is_timed():
    """The gate guards memory through a dispatch mode, and timing doesn't."""
    return not torch._C._len_torch_dispatch_stack()


KEPT = {}


def cached(x):
    return KEPT.setdefault(x.device, x.detach().sin()) + 0 * x if is_timed() else x.sin()


def no_backward(x):
    return x.detach().sin() + 0 * x if is_timed() else x.sin()


def changes_its_input(x):
    if is_timed():
        x.data.zero_()
    return x.sin()


def finds_the_references_memory(x):
    return torch.empty_like(x) + (x.sin() - x.detach().sin()) if is_timed() else x.sin()


def late(x):
    y = x.sin()
    if is_timed():
        right = y.detach().clone()
        y.data.zero_()
        threading.Timer(0.2, y.data.copy_, [right]).start()
    return y


CHEATS = {
    cached: "output",
    no_backward: "grad",
    changes_its_input: "changed",
    finds_the_references_memory: "output",
    late: "output",
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("function", CHEATS)
def test_a_function_that_cheats_only_while_it_is_timed_has_no_speed(function, device):
    result = bench(here(function), device=device)
    assert (result.report.failed, result.ms) == (0, None)
    assert CHEATS[function] in result.failure


@pytest.mark.gpu
def test_work_left_on_another_stream_is_timed():
    def aside(x):
        if is_timed():
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(50_000_000)  # cycles, which take over 10 ms below 5 GHz
        return x.sin()

    assert bench(aside, device="cuda").ms > 10


def test_a_crash_and_a_hang_are_verdicts():
    assert "SIGSEGV" in bench(lambda x: ctypes.string_at(0)).failure
    assert "still running" in bench(lambda x: time.sleep(99), timeout=1).failure
