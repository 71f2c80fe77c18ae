import itertools
import os
from functools import partial

import pytest
import torch

from orthotrain.bench.measuring import OUT_OF_MEMORY, median_ms_in_turns
from orthotrain.bench.turns import Crash, run_in_turns


def run(*jobs, cold=False):
    return dict(run_in_turns(jobs, torch.device("cpu"), parallel=len(jobs), cold=cold))


def note(path, word):
    with path.open("a") as file:
        print(word, file=file)


def noted(path, name, wait_for_turn):
    note(path, "ready")
    wait_for_turn()
    note(path, f"start-{name}")
    note(path, f"end-{name}")
    return os.getpid(), os.environ["TRITON_CACHE_DIR"]


def test_all_get_ready_and_then_take_turns_in_their_own_processes(tmp_path):
    log = tmp_path / "log"
    first, second = run(partial(noted, log, "a"), partial(noted, log, "b"), cold=True).values()
    assert log.read_text().split() == ["ready", "ready", "start-a", "end-a", "start-b", "end-b"]
    assert not {*first} & {*second, os.getpid()}


def in_turns(path, name, turns, wait_for_turn):
    for _ in range(turns):
        wait_for_turn()
        note(path, name)
    return name


def test_jobs_that_ask_for_more_turns_alternate(tmp_path):
    log = tmp_path / "log"
    assert run(partial(in_turns, log, "a", 4), partial(in_turns, log, "b", 2)) == {0: "a", 1: "b"}
    assert log.read_text().split() == list("ababaa")


@pytest.mark.parametrize(("device", "expected"), [("cpu", (5.0, 8)), ("cuda", (1.0, 0))])
def test_only_a_cpu_is_timed_in_several_turns(monkeypatch, device, expected):
    times, waits = itertools.count(1.0), []
    monkeypatch.setattr("orthotrain.bench.measuring.median_ms", lambda *_: next(times))
    median = median_ms_in_turns(print, torch.device(device), 3600, lambda: waits.append(1))
    assert (median, len(waits)) == expected


def dies(wait_for_turn):
    wait_for_turn()
    os._exit(3)


def raises(wait_for_turn):
    raise KeyError("tile")


def never_fits(wait_for_turn):
    return torch.empty(1 << 60, dtype=torch.uint8)


def fits_the_second_time(path, wait_for_turn):
    if not path.exists():
        path.touch()
        raise MemoryError
    return "timed"


def test_a_failure_is_a_result_and_a_crowded_job_gets_another_try(tmp_path):
    assert run(dies, raises, never_fits, partial(fits_the_second_time, tmp_path / "tried")) == {
        0: Crash("its process ended with status 3"),
        1: Crash("KeyError: 'tile'"),
        2: Crash(OUT_OF_MEMORY),
        3: "timed",
    }
