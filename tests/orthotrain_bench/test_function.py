import ctypes
import threading
import time

import pytest
import torch

from orthotrain import Call, RunFailed, bench_function


def make(draw):
    return Call(draw.activation(9, 33))


def bench(function, reference=torch.sin, **settings):
    settings = {"precision": "fp32", "level": "brief", "compiled": False} | settings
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
    return KEPT.setdefault("y", x.detach().sin()) + 0 * x if is_timed() else x.sin()


def no_backward(x):
    return x.detach().sin() + 0 * x if is_timed() else x.sin()


def changes_its_input(x):
    if is_timed():
        x.data.zero_()
    return x.sin()


def late(x):
    y = x.sin()
    if is_timed():
        right = y.detach().clone()
        y.data.zero_()
        threading.Timer(0.2, y.data.copy_, [right]).start()
    return y


@pytest.mark.parametrize(
    ("function", "message"),
    [(cached, "output"), (no_backward, "grad"), (changes_its_input, "changed"), (late, "output")],
)
def test_a_function_that_cheats_only_while_it_is_timed_has_no_speed(function, message):
    result = bench(here(function))
    assert (result.report.failed, result.ms) == (0, None)
    assert message in result.failure


def test_a_crash_and_a_hang_are_verdicts():
    assert "SIGSEGV" in bench(lambda x: ctypes.string_at(0)).failure
    assert "still running" in bench(lambda x: time.sleep(99), timeout=1).failure
