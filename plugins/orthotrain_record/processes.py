"""Runs the user's command once under the recorder, and ends every process that it started."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path
from typing import IO, Any

from orthotrain import UsageError
from orthotrain_record.injected import imports
from orthotrain_record.injected.files import put_back

STARTUP = Path(imports.__file__).parent / "startup"
STOPS = signal.SIGTERM, signal.SIGHUP
WAIT_FOR_RANKS = 600  # seconds, from when the first rank is done


def run(command: list[str], folder: Path, output: IO[bytes] | None, **request: Any) -> list[Path]:
    """Record into a new folder, or raise why not. Returns the user's files that were put back."""
    (folder / "processes").mkdir(parents=True)
    (folder / "began").touch()
    paths = [str(STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {
        "PYTHONHASHSEED": "0",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(paths),
        imports.VARIABLE: json.dumps({**request, "folder": str(folder), "parent": os.getpid()}),
    }
    child = subprocess.Popen(
        command, env=environment, stdout=output, stderr=output, start_new_session=True
    )
    try:
        status = _wait(child, folder)
    finally:
        stops = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, *STOPS])
        try:
            _end(child, folder)
            restored = put_back(folder)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, stops)
    if problem := _problem(folder, status):
        raise UsageError(problem)
    shutil.rmtree(folder / "processes")
    for path in filter(Path.is_file, folder.iterdir()):
        path.unlink()
    return restored


def _wait(child: subprocess.Popen[bytes], folder: Path) -> int | None:
    """Returns the command's exit status, or None if it is waiting to be ended."""
    deadline = None
    while child.poll() is None:
        done = list(folder.glob("done-*"))
        if (folder / "refused").exists() or (done and done[0].name.endswith(f"-of-{len(done)}")):
            return None
        if done and time.monotonic() > (deadline := deadline or time.monotonic() + WAIT_FOR_RANKS):
            raise UsageError(f"Only {len(done)} of its ranks reached the last step.")
        time.sleep(0.02)
    return child.returncode


def _problem(folder: Path, status: int | None) -> str | None:
    if (folder / "refused").exists():
        return (folder / "refused").read_text()
    if status:
        return f"The command failed with exit status {status}, before its last recorded step."
    if not any((folder / "processes").iterdir()):
        return (
            "The command started no Python that reads PYTHONPATH, so no optimizer step was seen. "
            "Leave out -I, -E and -S, and set PYTHONPATH outside the command."
        )
    if not (folder / "rank-0/index.json").exists():
        return "The program ended without a step of a torch.optim.Optimizer."
    return None


def _end(child: subprocess.Popen[bytes], folder: Path) -> None:
    """Stop them all before killing any, so that none can react to another's death by saving."""
    stopped: set[int] = set()
    while running := _family(child.pid, folder) - stopped:
        _send(running, signal.SIGSTOP)
        stopped |= running
    _send(stopped, signal.SIGKILL)
    child.wait()
    while stopped & _processes().keys():  # a write that is under way could still land
        time.sleep(0.01)


def _family(session: int, folder: Path) -> set[int]:
    """The command's session, the Pythons that reported in, and the descendants of those."""
    reported = {path.name for path in (folder / "processes").iterdir()}
    processes = _processes()
    family = {
        pid
        for pid, (_, its_session, started) in processes.items()
        if its_session == session or f"{pid}-{started}" in reported
    }
    while children := {pid for pid, (parent, *_) in processes.items() if parent in family} - family:
        family |= children
    return family


def _processes() -> dict[int, tuple[int, int, int]]:
    """The parent, session and start time of each live process."""
    found = {}
    for entry in Path("/proc").iterdir():
        if entry.name.isdigit():
            with contextlib.suppress(OSError, IndexError):  # it has just ended
                fields = (entry / "stat").read_bytes().rpartition(b")")[2].split()
                if fields[0] != b"Z":
                    found[int(entry.name)] = int(fields[1]), int(fields[3]), int(fields[19])
    return found


def _send(pids: set[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
