import itertools
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from orthotrain.cli import main

HERE = Path(__file__).parent
PRELOADED = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.run"]


def status_of(*argv):
    try:
        main([str(one) for one in argv])
    except SystemExit as stop:
        return stop.code
    return 0


@pytest.fixture
def orthotrain(capfd):
    """Runs a command, and gives its exit status and all that it printed."""

    def run(*argv):
        capfd.readouterr()
        return status_of(*argv), "".join(capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    """The start of a command that runs a script, as `python` would but sooner."""
    command = [sys.executable, HERE / "warm.py", tmp_path_factory.mktemp("warm") / "s"]
    with subprocess.Popen(
        [*command, "--serve", *PRELOADED],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
    ) as server:
        assert server.stdout.readline() == b"ready\n"
        yield command


@pytest.fixture(scope="session")
def loop(python, tmp_path_factory):
    """Gives the recording of loop.py under these settings, which is made only once."""
    root, numbers, made = tmp_path_factory.mktemp("loops"), itertools.count(), {}
    (root / "torchrun.py").write_text("from torch.distributed.run import main\nmain()\n")

    def record(settings="", *options, ranks=1):
        key = settings, options, ranks
        if key not in made:
            command = [*python, HERE / "loop.py", *settings.split()]
            if ranks > 1:
                with socket.create_server(("127.0.0.1", 0)) as free:
                    port = free.getsockname()[1]
                launch = f"--nproc-per-node={ranks} --master-addr=127.0.0.1 --master-port={port}"
                command = [*python, root / "torchrun.py", *launch.split(), "--no-python", *command]
            folder = root / str(next(numbers))
            assert status_of("record", folder, *options, "--", *command) == 0
            made[key] = folder
        return made[key]

    return record
