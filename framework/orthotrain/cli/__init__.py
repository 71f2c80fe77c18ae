"""The `orthotrain` command. Each subcommand, ours or a plugin's, is imported only when run."""

import argparse
import errno
import gc
import importlib
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from orthotrain.cli.arguments import PARSERS
from orthotrain.cli.plugin_commands import load_plugin_command, plugin_summaries
from orthotrain.errors import ON_PURPOSE, Interrupted, RunFailed, UsageError
from orthotrain.system.fork_server import start_early
from orthotrain.system.logs import printing_logs, steady_streams

COMMANDS = {
    "train": "Train a model",
    "gate": "Check that no switch changes the maths",
    "replay": "Make the op call that failed an audit again, alone",
    "ops": "List every implementation, and whether it can run here",
    "new-plugin": "Write a plugin package to start from",
}


def main(argv: list[str] | None = None) -> None:
    with steady_streams():
        _run(sys.argv[1:] if argv is None else argv)


def _run(argv: list[str]) -> None:
    is_ours = bool(argv) and argv[0] in COMMANDS
    command = argv[0] if is_ours else _parser().parse_args(argv[:1] or ["--help"]).command
    # Hydra's commands parse their own arguments, since plugins add to their settings.
    arguments = PARSERS[command](argv[1:]) if command in PARSERS else argv[1:]
    try:
        with printing_logs(), blaming_paths():
            if command == "train" and "torch" not in sys.modules and _is_local_sweep(argv):
                start_early(f"{__name__}.train")
            _load(command)(arguments)
    except ON_PURPOSE as error:
        print(error, file=sys.stderr)
        if isinstance(error, Interrupted):
            sys.exit(128 + error.signal)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _is_local_sweep(argv: list[str]) -> bool:
    names = {one.partition("=")[0] for one in argv}
    return bool(names & {"-m", "--multirun", "sweep"}) and "hydra/launcher" not in names


def _load(command: str) -> Callable[[Any], object]:
    with importing_torch():
        if command not in COMMANDS:
            return load_plugin_command(command)
        module = importlib.import_module(f"{__name__}.{command.replace('-', '_')}")
        function: Callable[[Any], object] = module.main
        return function


@contextmanager
def importing_torch() -> Iterator[None]:
    """Keeps the garbage collector away from what a command imports.

    PyTorch's many objects last until exit, and each full collection would walk them all.
    """
    if "torch" in sys.modules:  # a program has called us, whose collector it is
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def blaming_paths() -> Iterator[None]:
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
    added = {name: x for name, x in plugin_summaries().items() if name not in COMMANDS}
    for name, summary in (COMMANDS | added).items():
        commands.add_parser(name, help=summary.replace("%", "%%"))
    return parser
