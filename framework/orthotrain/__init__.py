"""A small PyTorch trainer whose switches change speed or memory, never the maths.

The public API is listed in __init__.pyi. Each name there is imported on first use, so that
`orthotrain --help` doesn't wait for torch.
"""

import ast
import importlib
import importlib.resources

_STUB = ast.parse((importlib.resources.files(__name__) / "__init__.pyi").read_bytes())
_HOMES = {alias.name: line.module for line in _STUB.body for alias in line.names}

__all__ = sorted(_HOMES)


def __getattr__(name):
    if name not in _HOMES:
        raise AttributeError(f"module 'orthotrain' has no attribute {name!r}")
    if _HOMES[name] == __name__:  # a public submodule
        return importlib.import_module(f"{__name__}.{name}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__():
    return __all__
