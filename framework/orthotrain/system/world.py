"""The processes that train one model together, whether we started them or torchrun did."""

import atexit
import gc
import math
import os
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from orthotrain.batch import Batch
from orthotrain.config import TrainerConfig
from orthotrain.errors import RunFailed, UsageError, one_line
from orthotrain.system.devices import choose_device
from orthotrain.system.processes import run_apart

Value = TypeVar("Value")

JOIN_TIMEOUTS = 5  # starting is slow, so a rank gets this many times `peer_timeout` to join


@dataclass(frozen=True, eq=False)
class MicroBatch:
    batch: Batch
    offset: int  # of its first sample in the global batch
    is_filler: bool = False  # it is run, but counts for nothing


@dataclass(frozen=True)
class World:
    """This process's place among the ranks. The default is a process that works alone."""

    rank: int = 0
    size: int = 1
    joined: bool = False  # whether it is in a process group, which may have a single rank
    spans_machines: bool = False

    @classmethod
    def current(cls) -> "World":
        if dist.is_available() and dist.is_initialized():
            _pause_at_exit()
            size = dist.get_world_size()
            return cls(dist.get_rank(), size, joined=True, spans_machines=_spans_machines(size))
        return cls()

    def share(self, batch: Batch, micro_batch_size: int | None) -> list[MicroBatch]:
        """This rank's samples of a global batch, in micro-batches.

        Every rank must make the same collective calls, so one with too few samples gets fillers.
        """
        each = math.ceil(len(batch) / self.size)
        first, size = self.rank * each, micro_batch_size or each
        return [
            MicroBatch(batch[start : min(start + size, first + each)], start)
            if start < len(batch)
            else MicroBatch(batch[:1], 0, is_filler=True)
            for start in range(first, first + each, size)
        ]

    def sum(self, x: Tensor) -> Tensor:
        """`x` summed over the ranks, in place."""
        if self.joined:
            dist.all_reduce(x, group=_group_for(x))
        return x

    def largest(self, value: int) -> int:
        """The largest of the ranks' values. The CPUs exchange them, so no GPU has to sync."""
        return self.largest_each(value)[0]

    def largest_each(self, *values: int) -> list[int]:
        if not self.joined:
            return list(values)
        shared = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(shared, dist.ReduceOp.MAX, _host_group())
        return shared.tolist()

    def agree(self, value: bytes) -> bool:
        """Whether every rank has the same bytes."""
        checksum = zlib.crc32(value)
        most, least = self.largest_each(checksum, -checksum)
        return most == -least

    def broadcast(self, x: Tensor) -> None:
        """Overwrite `x` with the first rank's."""
        if self.joined:
            dist.broadcast(x, 0, _group_for(x))

    def barrier(self) -> None:
        """Wait until every rank has come this far."""
        self.largest(0)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's `value`, in the order of the ranks."""
        values = [value] * self.size
        if self.joined:
            dist.all_gather_object(values, value, _host_group())
        return values

    def from_first(self, value: Value) -> Value:
        """The first rank's `value`."""
        box = [value]
        if self.joined:
            dist.broadcast_object_list(box, 0, _host_group(), torch.device("cpu"))
        return box[0]

    def to_first(self, rank: int, value: Value) -> Value:
        """On the first rank, the `value` of `rank`. Only those two need call it."""
        box, group, cpu = [value], _host_group(), torch.device("cpu")
        if self.rank == 0:
            dist.recv_object_list(box, rank, group, cpu)
        elif self.rank == rank:
            dist.send_object_list(box, 0, group, cpu)
        return box[0]


@cache
def _pause_at_exit() -> None:
    """Give gloo's threads time to drop the tensors of the last collective, which takes the GIL.

    One that asks for it while Python shuts down aborts the process. Destroying the group doesn't
    end them while a model or a cache still refers to it, and PyTorch has no call to wait for them.
    """
    atexit.register(time.sleep, 0.25)


_host_groups = WeakKeyDictionary[Any, Any]()


def _host_group() -> Any:
    """The group for tensors on the CPU. One that a caller made with NCCL alone takes none."""
    if "cpu:" in dist.get_backend_config():
        return None
    if dist.group.WORLD not in _host_groups:
        _host_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _host_groups[dist.group.WORLD]


def _group_for(x: Tensor) -> Any:
    return _host_group() if x.is_cpu else None


def launched_rank() -> int | None:
    """This process's rank if torchrun started it, and otherwise None."""
    launched = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"} <= os.environ.keys()
    return int(os.environ["RANK"]) if launched else None


def own_place(trainer: TrainerConfig) -> tuple[torch.device, World]:
    """The device and rank of a user's own loop. Under torchrun it joins the group until exit."""
    if launched_rank() is not None:
        group = torchrun_group(trainer)
        device = group.__enter__()
        atexit.register(group.__exit__, None, None, None)
        return device, World.current()
    if trainer.processes not in (1, (world := World.current()).size):
        raise UsageError(
            f"trainer.processes={trainer.processes} can't be used with a loop of your own, which "
            "runs in this process.\nStart the script with torchrun, or use orthotrain.Trainer."
        )
    return choose_device(trainer.device), world


def run_ranks(
    function: Callable[[torch.device], Value],
    processes: int,
    device: str = "cpu",
    timeout: float = TrainerConfig.collective_timeout,
) -> Value:
    """Start a group of local processes, and call the picklable `function(device)` in each.

    Returns the first rank's result, or raises the error of the first rank to fail.
    """
    devices = [_rank_device(device, rank, processes) for rank in range(processes)]
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "store"
        ranks = {
            f"Rank {rank}": partial(_run_local_rank, function, devices, rank, store, timeout)
            for rank in range(processes)
        }
        return run_apart(ranks, threads=max(1, torch.get_num_threads() // processes))[0]


@contextmanager
def torchrun_group(trainer: TrainerConfig) -> Iterator[torch.device]:
    """Join the group that torchrun's variables describe, and yield this rank's device."""
    local_rank, device = int(os.environ["LOCAL_RANK"]), trainer.device
    own = _rank_device(device, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1)))
    if dist.is_initialized():  # the caller's script has already joined the group
        yield own
        return
    with ExitStack() as stack:
        spans_machines = _spans_machines(int(os.environ["WORLD_SIZE"]))
        with _limiting_the_wait_to_join(trainer.peer_timeout) if spans_machines else nullcontext():
            stack.enter_context(_group(own, trainer.collective_timeout))
        yield own


@contextmanager
def _limiting_the_wait_to_join(peer_timeout: float) -> Iterator[None]:
    """End the process if the ranks don't all join in time. PyTorch would wait half an hour."""
    seconds = JOIN_TIMEOUTS * peer_timeout
    advice = (
        "See the other machines' output. If they show no other error, they can't reach each other: "
        "on each, set GLOO_SOCKET_IFNAME to the network interface that joins them, such as eth0."
    )
    late = RunFailed(
        f"The ranks didn't all join within {seconds:g} seconds, which is {JOIN_TIMEOUTS} times "
        f"trainer.peer_timeout.\n{advice}"
    )
    timer = threading.Timer(seconds, exit_with, [late])
    timer.start()
    try:
        yield
    except RuntimeError as error:
        raise RunFailed(f"The ranks can't connect ({one_line(error)}).\n{advice}") from error
    finally:
        timer.cancel()


def exit_with(error: RunFailed) -> NoReturn:
    """End the process from another thread, when the main one is stuck in PyTorch's C++."""
    try:
        print(error, file=sys.stderr, flush=True)
    finally:  # printing fails if the terminal was lost with the network
        os._exit(1)


def _spans_machines(size: int) -> bool:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) < size


@contextmanager
def local_group(
    device: torch.device,
    rank: int,
    size: int,
    store: Path,
    timeout: float = TrainerConfig.collective_timeout,
) -> Iterator[None]:
    """Join a group of local processes, which find each other through the new file `store`."""
    os.environ["LOCAL_WORLD_SIZE"] = str(size)
    if Path("/sys/class/net/lo").exists():  # local ranks have no need to listen on a network
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    shared = dist.FileStore(str(store), size)  # type: ignore[attr-defined]
    with _group(device, timeout, store=shared, rank=rank, world_size=size):
        World.current().barrier()  # or a quick rank could leave while another is still connecting
        yield


def _run_local_rank(
    function: Callable[[torch.device], Value],
    devices: list[torch.device],
    rank: int,
    store: Path,
    timeout: float,
) -> Value:
    with local_group(devices[rank], rank, len(devices), store, timeout):
        return function(devices[rank])


@contextmanager
def _group(device: torch.device, timeout: float, **options: Any) -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        options["device_id"] = device  # or NCCL would choose a card by the rank
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout), **options)
    yield
    if device.type == "cuda":
        gc.collect()  # NCCL can't close while a CUDA graph that holds its calls is alive
    # This is skipped after an error, when it could wait for a rank that is gone.
    dist.destroy_process_group()


def _rank_device(setting: str, local_rank: int, processes: int) -> torch.device:
    first = choose_device(setting)
    if first.type == "cpu":
        return first
    if first.index + processes > (count := torch.cuda.device_count()):
        raise UsageError(
            f"{processes} processes need a GPU each, starting at {first}, and this machine has "
            f"{count}.\n"
            "Lower trainer.processes, or set trainer.device=cpu."
        )
    return torch.device("cuda", first.index + local_rank)
