"""The processes that train one model together, whether we started them or torchrun did."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from orthotrain.batch import Batch
from orthotrain.devices import choose_device
from orthotrain.errors import UsageError
from orthotrain.processes import run_apart

Value = TypeVar("Value")


@dataclass(frozen=True)
class World:
    """This process's place among the ranks. The default is a process that works alone."""

    rank: int = 0
    size: int = 1
    joined: bool = False  # in a process group, even one of a single rank

    @classmethod
    def current(cls) -> "World":
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size(), joined=True)
        return cls()

    def share(self, batch: Batch) -> tuple[Batch, int]:
        """This rank's samples of a global batch, and the index of the first.

        Every rank must make the same collective calls, so a short share is filled up with samples
        that count for nothing.
        """
        each = -(-len(batch) // self.size)
        first = self.rank * each
        return batch.padded(each * self.size)[first : first + each], first

    def sum(self, x: Tensor) -> Tensor:
        """`x` summed over the ranks, in place."""
        if self.joined:
            dist.all_reduce(x)
        return x

    def largest(self, value: int) -> int:
        """The largest of the ranks' values. It travels between CPUs, so no GPU is waited for."""
        if not self.joined:
            return value
        shared = torch.tensor(value)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return int(shared)

    def barrier(self) -> None:
        """Wait until every rank has come this far."""
        self.largest(0)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's `value`, in the order of the ranks."""
        values = [value] * self.size
        if self.joined:
            dist.all_gather_object(values, value)
        return values

    def from_first(self, value: Value) -> Value:
        """The first rank's `value`."""
        box = [value]
        if self.joined:
            dist.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]


def launched_rank() -> int | None:
    """The rank that torchrun gave this process, if it started it."""
    launched = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"} <= os.environ.keys()
    return int(os.environ["RANK"]) if launched else None


def run_ranks(
    function: Callable[[torch.device], Value], processes: int, device: str = "cpu"
) -> Value:
    """Call a picklable `function(rank's device)` in each of a group of new local processes.

    Returns the first rank's result, or raises the error of the first rank to fail.
    """
    devices = [_rank_device(device, rank, processes) for rank in range(processes)]
    with tempfile.TemporaryDirectory() as folder:
        meeting = Path(folder) / "store"
        ranks = {
            f"Rank {rank}": partial(_be_rank, function, devices, rank, meeting)
            for rank in range(processes)
        }
        return run_apart(ranks, threads=max(1, torch.get_num_threads() // processes))[0]


@contextmanager
def torchrun_group(device: str) -> Iterator[torch.device]:
    """Join the group that torchrun's variables describe, and give this rank's device."""
    local_rank = int(os.environ["LOCAL_RANK"])
    own = _rank_device(device, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1)))
    if dist.is_initialized():  # the caller's script has already joined the group
        yield own
        return
    with _group(own):
        yield own


@contextmanager
def local_group(device: torch.device, rank: int, size: int, meeting: Path) -> Iterator[None]:
    """Join the other processes of this machine that name the same `meeting`, a new file."""
    os.environ["LOCAL_WORLD_SIZE"] = str(size)
    if Path("/sys/class/net/lo").exists():  # local ranks have no need to listen on a network
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with _group(device, store=dist.FileStore(str(meeting), size), rank=rank, world_size=size):
        yield


def _be_rank(
    function: Callable[[torch.device], Value], devices: list[torch.device], rank: int, meeting: Path
) -> Value:
    with local_group(devices[rank], rank, len(devices), meeting):
        return function(devices[rank])


@contextmanager
def _group(device: torch.device, **rendezvous: Any) -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", **rendezvous)
    yield
    # This is skipped after an error, when it could wait for a rank that is gone.
    dist.destroy_process_group()


def _rank_device(setting: str, local_rank: int, processes: int) -> torch.device:
    first = choose_device(setting)
    if first.type == "cpu":
        return first
    if first.index + processes > (count := torch.cuda.device_count()):
        raise UsageError(
            f"{processes} processes need a GPU each from {first} on, and there are {count}.\n"
            "Lower trainer.processes, or set trainer.device=cpu."
        )
    return torch.device("cuda", first.index + local_rank)
