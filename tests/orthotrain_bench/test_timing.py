import itertools

import pytest
import torch

from orthotrain_bench import timing

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_one_slow_call_does_not_move_the_median(monkeypatch):
    now, costs = [0.0], itertools.chain([0.002] * 20, [5.0], itertools.repeat(0.002))
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    def work():
        now[0] += next(costs)

    assert timing.median_ms(work, CPU, seconds=0.1) == pytest.approx(2)


@pytest.mark.parametrize("device", DEVICES)
def test_memory_tells_the_peak_from_what_is_kept(device):
    x = torch.ones(1 << 18, device=device)  # 1 MiB
    assert timing.memory_of(lambda: x.repeat(3)[: len(x)].clone(), x.device) == (
        4 << 20,
        1 << 20,
    )


@pytest.mark.parametrize(("device", "turns"), [("cpu", 9), ("cuda", 1)])
def test_only_a_cpu_is_timed_in_several_turns(monkeypatch, device, turns):
    now, waits = [0.0], []
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    monkeypatch.setattr("torch.cuda.synchronize", lambda device: None)

    def work():
        now[0] += 0.001 * (len(waits) + 1)

    median = timing.median_ms_in_turns(work, torch.device(device), 90, lambda: waits.append(1))
    assert (median, len(waits)) == (pytest.approx((turns + 1) / 2), turns - 1)


def test_the_slower_ceiling_binds():
    ceilings = timing.Ceilings(bytes_per_second=1e3, flops_per_second=1e6)
    assert ceilings.least_ms(flops=1e6, bytes_moved=1) == 1000
    assert ceilings.least_ms(flops=1, bytes_moved=2e3) == 2000
