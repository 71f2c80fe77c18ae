"""The arguments of the commands that don't use Hydra.

They are kept apart from the commands so that `--help` and a mistyped flag are answered at once,
without the seconds that importing torch takes.
"""

import argparse
from pathlib import Path

from orthotrain.config import PRECISIONS


def _ops(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="orthotrain ops", description="List every implementation, and whether it can run here."
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--precision", default="auto", choices=["auto", *PRECISIONS])
    return parser.parse_args(argv)


def _replay(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="orthotrain replay",
        description="Repeat the op call that failed an audit, and compare it with its reference.",
    )
    add = parser.add_argument
    add("file", metavar="FILE", type=Path, help="a .safetensors file under a run's audits/")
    add("--implementation", metavar="NAME", help="another one to try (default: the run's)")
    add("--device", choices=["cpu", "cuda"], help="where to run it (default: as in the run)")
    return parser.parse_args(argv)


def _new_plugin(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="orthotrain new-plugin", description="Write a plugin package to start from."
    )
    parser.add_argument(
        "folder", type=Path, metavar="NAME", help="a new folder; its last part names the plugin"
    )
    return parser.parse_args(argv)


PARSERS = {"ops": _ops, "replay": _replay, "new-plugin": _new_plugin}
