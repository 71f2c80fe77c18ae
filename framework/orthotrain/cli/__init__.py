"""The `orthotrain` command. Each subcommand is a module here, imported only when it is run."""

import argparse
import errno
import gc
import importlib
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from types import ModuleType

from orthotrain.cli.arguments import PARSERS
from orthotrain.errors import Interrupted, RunFailed, UsageError
from orthotrain.logs import printing_logs
from orthotrain.streams import steady_streams

COMMANDS = {
    "train": "train a model",
    "preview": "print a few samples as the model sees them in training",
    "gate": "check that no switch changes the maths",
    "bench": "time ops or a whole step beside their peers",
    "tune": "find the fastest switches for a model on this machine",
    "replay": "make the op call that failed an audit again, alone",
    "ops": "list every implementation, and whether it can run here",
    "report": "show the runs in a folder side by side",
    "eval": "measure a model's loss on a file or a folder",
    "sample": "generate text from a run",
    "export": "write a run as a Hugging Face model",
    "new-plugin": "write a plugin package to start from",
}


def main(argv: list[str] | None = None) -> None:
    with steady_streams():
        _run(sys.argv[1:] if argv is None else argv)


def _run(argv: list[str]) -> None:
    command = _parser().parse_args(argv[:1] or ["--help"]).command
    # Hydra's commands parse their own arguments, since plugins add to their settings.
    arguments = PARSERS[command](argv[1:]) if command in PARSERS else argv[1:]
    try:
        with printing_logs(), _blaming_paths():
            _load(command).main(arguments)
    except (UsageError, RunFailed, Interrupted) as error:
        print(error, file=sys.stderr)
        if isinstance(error, Interrupted):
            sys.exit(128 + error.signal)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _load(command: str) -> ModuleType:
    """Import the command's module, and keep the garbage collector away from what that makes.

    PyTorch's many objects last until exit, and each full collection would walk them all.
    """
    name = f"{__name__}.{command.replace('-', '_')}"
    if "torch" in sys.modules:  # a program has called us, and we leave its collector alone
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _blaming_paths() -> Iterator[None]:
    """A path that the system refuses is the user's to mend, whichever code met it first."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        kind = RunFailed if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO) else UsageError
        raise kind(f"{error.filename} can't be used: {error.strerror}.") from error
    except RuntimeError as error:
        if error.args != ("Could not determine home directory.",):  # pathlib has no class for it
            raise
        raise UsageError("A path starts with ~, but there is no such home folder.") from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="orthotrain",
        description="A PyTorch trainer whose switches change speed or memory, never the maths.",
        epilog="`orthotrain COMMAND --help` shows a command's settings.",
    )
    parser.add_argument("--version", action="version", version=version("orthotrain"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
