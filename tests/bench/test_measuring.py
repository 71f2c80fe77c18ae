import itertools

import pytest
import torch

from orthotrain.bench import measuring

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_one_slow_call_does_not_move_the_median(monkeypatch):
    now, costs = [0.0], itertools.chain([0.002] * 20, [5.0], itertools.repeat(0.002))
    monkeypatch.setattr(measuring.time, "perf_counter", lambda: now[0])

    def work():
        now[0] += next(costs)

    assert measuring.median_ms(work, CPU, seconds=0.1) == pytest.approx(2)


@pytest.mark.parametrize("device", DEVICES)
def test_memory_tells_the_peak_from_what_is_kept(device):
    x = torch.ones(1 << 18, device=device)  # 1 MiB
    assert measuring.memory_of(lambda: x.repeat(3)[: len(x)].clone(), x.device) == (
        4 << 20,
        1 << 20,
    )


def test_running_out_of_memory_is_recognised():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert measuring.describe_error(caught.value) == measuring.OUT_OF_MEMORY
    assert measuring.describe_error(ValueError("first\nsecond")) == "ValueError: first"


def test_the_slower_ceiling_binds():
    ceilings = measuring.Ceilings(bytes_per_second=1e3, flops_per_second=1e6)
    assert ceilings.least_ms(flops=1e6, bytes_moved=1) == 1000
    assert ceilings.least_ms(flops=1, bytes_moved=2e3) == 2000
