"""Trains on two nodes under torchrun, cuts the cable between them, and resumes.

    sudo .venv/bin/python scripts/check_nodes.py [SCENARIO ...]

Each node is a network namespace with its own host name, and with its own disk or a shared one. It
needs Linux, root and iproute2. The nodes can reach only each other, and are removed at the end.
"""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from small_runs import SMALL, CheckFailed, Job, expect, last_checkpoint, read_curve, read_result

ADDRESSES = "192.0.2.1", "192.0.2.2"  # of a range that is reserved for examples
PEER_TIMEOUT = 10
ENDS_WITHIN = PEER_TIMEOUT + 10  # seconds after a cut, as docs/scaling.md promises
TOLERANCE = 1e-5  # on each loss and each weight: fp32's rounding, when sums change their order
SETTINGS = (
    *SMALL,
    "trainer.steps=40",
    "trainer.checkpoint_every=8",
    "trainer.eval_every=12",
    f"trainer.peer_timeout={PEER_TIMEOUT}",
    "resume=auto",
)
CORPUS = "".join(f"{n} times {n} makes {n * n}.\n" for n in range(400))


def ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True)


class Cluster:
    """Two nodes and a cable. Both see their disk at `self.disk`, with corpus.txt and run/ on it."""

    def __init__(self, folder: Path, cleanup: ExitStack, *, shared: bool) -> None:
        self.folder, self._cleanup, self._starts = folder, cleanup, 0
        self.environment: dict[str, str] = {}
        self.disk = folder / "disk"
        self.disks = [folder / f"disk-{0 if shared else node}" for node in (0, 1)]
        self.run = self.disks[0] / "run"
        self.disk.mkdir(parents=True)
        for disk in self.disks:
            disk.mkdir(exist_ok=True)
            (disk / "corpus.txt").write_text(CORPUS)
        self.hosts = folder / "hosts"
        self.hosts.write_text("127.0.0.1 localhost\n{} node0\n{} node1\n".format(*ADDRESSES))

        self.spaces = first, second = [f"orthotrain-{os.getpid()}-{node}" for node in (0, 1)]
        for space in self.spaces:
            ip("netns", "add", space)
            cleanup.callback(ip, "netns", "delete", space)
        ip("-n", first, "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", second)
        for space, address in zip(self.spaces, ADDRESSES, strict=True):
            ip("-n", space, "address", "add", f"{address}/24", "dev", "eth0")
            ip("-n", space, "link", "set", "lo", "up")
        self.plug("up")

    def plug(self, state: str) -> None:
        """With the cable "down", packets vanish, and no connection is closed."""
        for space in self.spaces:
            ip("-n", space, "link", "set", "eth0", state)

    def start(self, node: int, *settings: str, meeting: str = "", ranks: int = 1) -> Job:
        """The command of docs/scaling.md, on one node. `meeting` replaces torchrun's options."""
        self._starts += 1
        meeting = meeting or f"--nnodes=2 --node-rank={node} --master-addr=node0"
        torchrun = [sys.executable, "-m", "torch.distributed.run", *meeting.split()]
        torchrun += [f"--nproc-per-node={ranks}"]
        train = ["-m", "orthotrain", "train", *SETTINGS, *on_disk(self.disk), *settings]
        steps = [
            ["hostname", f"node{node}"],
            ["mount", "--bind", str(self.hosts), "/etc/hosts"],
            ["mount", "--bind", str(self.disks[node]), str(self.disk)],
            ["exec", *torchrun, *train],
        ]
        inside = ["ip", "netns", "exec", self.spaces[node], "unshare", "--uts", "--mount"]
        script = " && ".join(map(shlex.join, steps))
        log = self.folder / f"{self._starts}-node{node}.log"
        job = Job([*inside, "sh", "-c", script], log, self.environment)
        self._cleanup.callback(job.kill)
        return job

    def start_both(self, *settings: str) -> list[Job]:
        return [self.start(node, *settings) for node in (0, 1)]


def on_disk(disk: Path) -> list[str]:
    names = {"data.path": "corpus.txt", "data.cache_dir": "cache", "hydra.run.dir": "run"}
    return [f"{key}={disk / name}" for key, name in names.items()]


def train_alone(folder: Path) -> Path:
    folder.mkdir()
    (folder / "corpus.txt").write_text(CORPUS)
    command = [sys.executable, "-m", "orthotrain", "train", *SETTINGS, *on_disk(folder)]
    Job(command, folder / "train.log").succeed()
    return folder / "run"


def reach_step(job: Job, step: int) -> None:
    reached = job.wait_until(lambda: f"step {step}/" in job.output)
    expect(reached, f"The run ended before step {step}. See {job.log}")


def expect_to_say(job: Job, words: str) -> None:
    """The job fails, with these words and with no traceback through orthotrain."""
    expect(job.wait() != 0, f"The command should have failed. See {job.log}")
    expect(words in job.output, f"{job.log} doesn't say {words!r}")
    expect("orthotrain/__main__.py" not in job.output, f"{job.log} has a traceback")


def saved_weights(checkpoint: Path) -> dict[str, np.ndarray]:
    """Under FSDP, each rank's file has its rows of each."""
    shards = [load_file(file) for file in sorted(checkpoint.glob("model*.safetensors"))]
    return {name: np.concatenate([one[name] for one in shards]) for name in shards[0]}


def finish(jobs: Sequence[Job], run: Path, alone: Path, *, resumed: bool = True) -> str:
    """The jobs finish the run, with the curve and the weights of the one process in `alone`."""
    for job in jobs:
        job.succeed()
    expect(not resumed or "Resuming from step" in jobs[0].output, f"{jobs[0].log} started over")
    expect(read_result(run)["status"] == "finished", f"{run} isn't finished")
    ours, theirs = read_curve(run), read_curve(alone)
    expect([x[0] for x in ours] == [x[0] for x in theirs], f"{run} has other steps in its curve")
    loss = max(abs(a[1] - b[1]) for a, b in zip(ours, theirs, strict=True))
    got, wanted = (saved_weights(last_checkpoint(x)) for x in (run, alone))
    weight = max(abs(got[name] - wanted[name]).max() for name in wanted)
    report = f"losses within {loss:.1e} and weights within {weight:.1e} of one process's"
    expect(loss <= TOLERANCE and weight <= TOLERANCE, f"{run} has only {report}")
    return report


def cut(cluster: Cluster, *settings: str) -> str:
    """Start a run, and pull the cable in its middle. Both nodes must end, and say why."""
    jobs = cluster.start_both(*settings)
    reach_step(jobs[0], 10)
    cluster.plug("down")
    cut_at, seconds = time.monotonic(), []
    for job in jobs:
        expect_to_say(job, "trainer.peer_timeout")
        seconds.append(time.monotonic() - cut_at)
    cluster.plug("up")
    result = read_result(cluster.run)
    expect(result["status"] == "failed", f"{cluster.run} is {result['status']}")
    expect("trainer.peer_timeout" in result["error"], f"{cluster.run} records another error")
    report = f"both nodes had ended {max(seconds):.0f} s after the cut"
    expect(max(seconds) <= ENDS_WITHIN, f"Too slow: {report}")
    return report


# The scenarios. Each returns what it measured.


def unbroken(strategy: str, cluster: Cluster, alone: Path) -> str:
    """Two ranks on one node and one on the other."""
    setting = f"trainer.strategy={strategy}"
    jobs = [cluster.start(0, setting, ranks=2), cluster.start(1, setting)]
    return finish(jobs, cluster.run, alone, resumed=False)


def cut_and_resume_on_two(strategy: str, cluster: Cluster, alone: Path) -> str:
    setting = f"trainer.strategy={strategy}"
    ended = cut(cluster, setting)
    return f"{ended}; {finish(cluster.start_both(setting), cluster.run, alone)}"


def cut_and_resume_on_one(strategy: str, cluster: Cluster, alone: Path) -> str:
    """The node that was second goes on alone."""
    setting = f"trainer.strategy={strategy}"
    ended = cut(cluster, setting)
    job = cluster.start(1, setting, meeting="--nnodes=1 --master-addr=node1")
    return f"{ended}; {finish([job], cluster.run, alone)}"


def elastic(cluster: Cluster, alone: Path) -> str:
    """After a cut, torchrun itself starts the first node again, alone."""
    meeting = "--nnodes=1:2 --max-restarts=1 --rdzv-backend=c10d --rdzv-endpoint=node0:29400"
    first, second = (cluster.start(node, meeting=meeting) for node in (0, 1))
    reach_step(first, 10)
    expect("with 2 ddp processes" in first.output, f"{first.log} began with one node")
    cluster.plug("down")
    report = finish([first], cluster.run, alone)
    expect("has lost another rank" in second.output, f"{second.log} doesn't say what happened")
    return report


def preempted(cluster: Cluster, alone: Path) -> str:
    """SIGTERM to the second node's torchrun makes the first save."""
    jobs = cluster.start_both("trainer.checkpoint_every=0")
    reach_step(jobs[0], 5)
    jobs[1].process.send_signal(signal.SIGTERM)
    expect_to_say(jobs[0], "Interrupted, and saved step")
    jobs[1].wait()
    return finish(cluster.start_both(), cluster.run, alone)


def node_dies(cluster: Cluster, alone: Path) -> str:
    jobs = cluster.start_both()
    reach_step(jobs[0], 10)
    jobs[1].kill()
    expect_to_say(jobs[0], "has lost")
    return "the first node says so"


def separate_disks(strategy: str, cluster: Cluster, alone: Path) -> str:
    """The first node writes every shard. A resume is refused until the second has a copy."""
    setting = f"trainer.strategy={strategy}"
    ended = cut(cluster, setting)
    for job in cluster.start_both(setting):
        expect_to_say(job, "node1 has no checkpoint")
    shutil.copytree(cluster.run, cluster.disks[1] / "run")
    return f"{ended}; {finish(cluster.start_both(setting), cluster.run, alone)}"


def missing_corpus(cluster: Cluster, alone: Path) -> str:
    (cluster.disks[1] / "corpus.txt").unlink()
    for job in cluster.start_both():
        expect_to_say(job, "corpus.txt doesn't exist")
    return "both nodes name the file that the second lacks"


def loopback_names(cluster: Cluster, alone: Path) -> str:
    """As on Debian and Ubuntu, where a machine's own name leads to its loopback address."""
    cluster.hosts.write_text(f"127.0.0.1 localhost\n{ADDRESSES[0]} node0\n127.0.1.1 node1\n")
    for job in cluster.start_both():
        expect_to_say(job, "GLOO_SOCKET_IFNAME")
    cluster.environment["GLOO_SOCKET_IFNAME"] = "eth0"
    return finish(cluster.start_both(), cluster.run, alone, resumed=False)


def typo(cluster: Cluster, alone: Path) -> str:
    """The second node's command ends before it has joined the first."""
    first, second = cluster.start(0), cluster.start(1, "trainer.stpes=3")
    expect_to_say(second, "is not a setting")
    expect_to_say(first, "didn't all join")
    return "the first node stops waiting"


SCENARIOS: dict[str, Callable[[Cluster, Path], str]] = {
    **{
        f"{strategy}-{name}": partial(scenario, strategy)
        for strategy in ("ddp", "fsdp")
        for name, scenario in [
            ("unbroken", unbroken),
            ("resume-on-one", cut_and_resume_on_one),
            ("resume-on-two", cut_and_resume_on_two),
            ("separate-disks", separate_disks),
        ]
    },
    "elastic": elastic,
    "preempted": preempted,
    "node-dies": node_dies,
    "missing-corpus": missing_corpus,
    "loopback-names": loopback_names,
    "typo": typo,
}
WITH_SEPARATE_DISKS = "ddp-separate-disks", "fsdp-separate-disks", "missing-corpus"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scenarios", nargs="*", help=f"all by default: {', '.join(SCENARIOS)}")
    names = parser.parse_args().scenarios or list(SCENARIOS)
    if unknown := [name for name in names if name not in SCENARIOS]:
        parser.error(f"there is no scenario {unknown[0]}")
    if os.geteuid() or not shutil.which("ip"):
        parser.error("making network namespaces needs root, and the ip command of iproute2")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the nodes are removed

    folder, failures = Path(tempfile.mkdtemp(prefix="orthotrain-nodes-")), 0
    alone = train_alone(folder / "alone")
    for name in names:
        try:
            with ExitStack() as cleanup:
                cluster = Cluster(folder / name, cleanup, shared=name not in WITH_SEPARATE_DISKS)
                print(f"pass  {name}: {SCENARIOS[name](cluster, alone)}", flush=True)
        except CheckFailed as failure:
            failures += 1
            print(f"FAIL  {name}: {failure}", flush=True)
    if failures:
        sys.exit(f"{failures} of {len(names)} scenarios failed. Their files are in {folder}")
    shutil.rmtree(folder)
    print(f"All {len(names)} scenarios passed.")


if __name__ == "__main__":
    main()
