"""Sets up each library as the program imports it, so that nothing is imported early or in vain."""

from __future__ import annotations

import importlib
import json
import os
import sys
import zlib
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from .files import FileGuard

VARIABLE = "ORTHOTRAIN_RECORD"  # holds the request, as JSON


def install() -> None:
    if VARIABLE not in os.environ:
        return
    request = json.loads(os.environ[VARIABLE])
    folder = Path(request["folder"])
    (folder / "processes" / f"{os.getpid()}-{start_time(os.getpid())}").touch()
    guard = FileGuard(folder)

    def seed() -> int:
        """Like an unseeded start, it differs between ranks. Unlike one, it can be repeated."""
        processes = sys.modules.get("multiprocessing.process")
        name = processes.current_process().name if processes else "MainProcess"
        rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0"))
        return zlib.crc32(f"{request['seed']} {rank} {name}".encode())

    def set_up_torch(torch: Any) -> None:
        torch.manual_seed(seed())
        torch.save = torch.serialization.save = guard.saving(torch.save, "f")
        importlib.import_module(f"{__package__}.recorder").install(request, guard)

    def set_up_safetensors(module: Any) -> None:
        module.save_file = guard.saving(module.save_file, "filename")

    actions: dict[str, Callable[[Any], object]] = {
        "random": lambda module: module.seed(seed()),
        "numpy.random": lambda module: module.seed(seed()),
        "torch": set_up_torch,
        "safetensors.torch": set_up_safetensors,
    }
    for name in [name for name in actions if name in sys.modules]:  # as a .pth file can cause
        actions.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(actions))


def start_time(pid: int) -> str:
    """With its id, this tells a process from a later one that has the same id."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()


class _AfterImport:
    def __init__(self, actions: dict[str, Callable[[Any], object]]) -> None:
        self.actions = actions

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.actions:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_act(module: Any) -> None:
            execute(module)
            if action := self.actions.pop(module.__name__, None):
                action(module)

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec
