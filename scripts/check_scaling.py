"""Shows what one machine can show of a run on many GPUs. The first two fail if they miss a bound.

    python scripts/check_scaling.py memory     # CPU: four ranks under FSDP beside one process
    python scripts/check_scaling.py overhead   # GPU: a group of one beside a plain step of 125m
    python scripts/check_scaling.py rank       # GPU: one rank of eight, for Llama 3's 8B shape

Further arguments are settings, as `orthotrain train` takes them. `memory` needs 7 GB.
"""

import os
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from orthotrain import Session, load_config
from orthotrain.system.processes import run_apart
from orthotrain.system.world import local_group, run_ranks

GB = 1e9
LARGE = "model.layers=24 model.width=896 model.heads=14 model.mlp_width=2432 trainer.device=cpu"
LARGE += " model.sequence_length=8 trainer.batch_size=4 optimizer.lr=1e-5"
LLAMA_8B = "model.layers=32 model.width=4096 model.heads=32 model.kv_heads=8 model.mlp_width=14336"
LLAMA_8B += " model.vocab_size=128256 model.tie_embeddings=false model.sequence_length=4096"
LLAMA_8B += " model.dropout=0 trainer.batch_size=8 trainer.strategy=fsdp optimizer.lr=1e-5"
RANKS = 8
LINK_BYTES_PER_SECOND = 350 * GB  # assumed: of the 450 GB/s that NVLink 4 has each way


def host_peak() -> int:
    """All that this process has had in memory at once, with its imports and mapped files."""
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def train_and_save(settings: list[str], folder: Path, _: object = None) -> tuple[list[float], int]:
    session = Session(load_config(*LARGE.split(), "trainer.steps=4", *settings))
    losses = [session.step()["train/loss"] for _ in range(2)]
    session.save(folder)
    return losses, session.world.largest(host_peak())


def memory(settings: list[str]) -> None:
    """Two steps from the seed and a save, and then the same from that checkpoint."""
    with tempfile.TemporaryDirectory() as parent:
        one, four = Path(parent, "one"), Path(parent, "four")
        for start in "seed", "checkpoint":
            of_one, of_four = ([f"resume={x}"] * (start != "seed") for x in (one, four))
            alone = partial(train_and_save, [*settings, *of_one], one)
            wanted, whole = run_apart({"One process": alone})[0]
            sharded = partial(train_and_save, [*settings, *of_four, "trainer.strategy=fsdp"], four)
            got, part = run_ranks(sharded, 4)
            apart = max(abs(x - y) for x, y in zip(got, wanted, strict=True))
            print(
                f"From the {start}: one process peaks at {whole / GB:.2f} GB, and the largest of "
                f"four ranks at {part / GB:.2f} GB ({part / whole:.0%}). The losses are {got}, "
                f"within {apart:.1e}."
            )
            if apart > 1e-4 or part > whole / 2:
                sys.exit("That is not the same curve in under half the memory.")


def seconds_per_step(session: Session, steps: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        session.step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def overhead(settings: list[str]) -> None:
    shape = "model=125m", "model.vocab_size=50304", *settings
    sessions = {"plain": Session(load_config(*shape))}
    with (
        tempfile.TemporaryDirectory() as folder,
        local_group(sessions["plain"].device, 0, 1, Path(folder, "store")),
    ):
        for strategy in "ddp", "fsdp":
            sessions[strategy] = Session(load_config(*shape, f"trainer.strategy={strategy}"))
        for name, session in sessions.items():
            loss = [session.step() for _ in range(16)][-1]["train/loss"]
            print(f"{name}: loss {loss:.5f} at step 16, graph {session.run.result.cuda_graphs}")
        turns = [[seconds_per_step(x, 8) for x in sessions.values()] for _ in range(4)]
        plain, ddp, fsdp = map(statistics.median, zip(*turns, strict=True))
        print(
            f"plain {1e3 * plain:.2f} ms, DDP {ddp / plain - 1:+.1%}, FSDP {fsdp / plain - 1:+.1%}"
        )
        del session, sessions
    if ddp > 1.03 * plain or fsdp > 1.08 * plain:
        sys.exit("That is more than 3% for DDP, or 8% for FSDP.")


@dataclass
class Exchange:
    """Stands in for a collective of FSDP. It counts what a ring would send, and copies instead."""

    name: str
    sent: Counter[str]

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: object) -> None:
        self.sent[self.name] += (RANKS - 1) * min(output_tensor.nbytes, input_tensor.nbytes)
        if self.name == "gathers":
            output_tensor.view(RANKS, -1)[1:] = input_tensor
        else:
            output_tensor.copy_(input_tensor[: len(output_tensor)])


def rank(settings: list[str]) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    os.environ["LOCAL_WORLD_SIZE"] = str(RANKS)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    start, sent = time.perf_counter(), Counter[str]()
    session = Session(load_config(*LLAMA_8B.split(), *settings))
    print(
        f"{session.run.result.parameters:,} parameters start in {time.perf_counter() - start:.0f} s"
    )
    print(f"The card has peaked at {torch.cuda.max_memory_allocated() / GB:.1f} GB so far.")
    for module in session.run.model.modules():
        if isinstance(module, FSDPModule):
            module.set_custom_all_gather(Exchange("gathers", sent))  # type: ignore[arg-type]
            module.set_custom_reduce_scatter(Exchange("gradients", sent))  # type: ignore[arg-type]
    print(f"Step 1 has the gradient norm {session.step()['train/grad_norm']:.3g}.")
    each_step = dict(sent)
    seconds_per_step(session, 3)
    seconds = seconds_per_step(session, 5)
    tokens = session.config.trainer.batch_size * session.config.model.sequence_length
    on_links = sum(each_step.values()) / LINK_BYTES_PER_SECOND
    card, reserved = torch.cuda.max_memory_allocated() / GB, torch.cuda.max_memory_reserved() / GB
    print(
        f"A step of {tokens // RANKS:,} tokens takes {1e3 * seconds:.0f} ms. The card peaks at "
        f"{card:.1f} GB ({reserved:.1f} reserved), and the host at {host_peak() / GB:.1f} GB.\n"
        "The rank would send "
        + " and ".join(f"{size / GB:.1f} GB for {name}" for name, size in each_step.items())
        + f", in an estimated {1e3 * on_links:.0f} ms.\nEight cards would train on an estimated "
        f"{tokens / (seconds + on_links):,.0f} tokens a second if none of that overlaps the "
        f"computing, and {tokens / max(seconds, on_links):,.0f} if all of it does."
    )


if __name__ == "__main__":
    checks: dict[str, Any] = {"memory": memory, "overhead": overhead, "rank": rank}
    if len(sys.argv) < 2 or sys.argv[1] not in checks:
        sys.exit(__doc__)
    checks[sys.argv[1]](sys.argv[2:])
