import os
from functools import partial

import torch

from orthotrain.bench.measuring import OUT_OF_MEMORY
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
