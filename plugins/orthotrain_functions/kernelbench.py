"""A problem and a solution in KernelBench's format, as a subject for the gates."""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from orthotrain import Call, Inputs, RunFailed, UsageError
from orthotrain_functions.gating import Kernel
from orthotrain_functions.isolated import Isolated
from orthotrain_functions.prepared import DTYPES

PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}


def subject(name: str, seed: int) -> Isolated:
    """What loads `kernelbench:PROBLEM.py:SOLUTION.py`. Neither file runs in this process."""
    parts = name.split(":")[1:]
    if len(parts) < 2 or parts[2:] not in ([], ["tf32"], ["bf16"], ["fp8"]):
        raise UsageError(
            f"subject={name} must be kernelbench:PROBLEM.py:SOLUTION.py, and may end with :tf32, "
            ":bf16 or :fp8 for the coarsest type that the solution may compute in."
        )
    problem, solution = (Path(part).absolute() for part in parts[:2])
    for path in problem, solution:
        if not (path.is_file() and path.suffix == ".py"):
            raise UsageError(f"subject={name} names {path}, which is not a Python file.")
    return Isolated(partial(load, problem, solution, seed, *parts[2:]))


def load(problem: Path, solution: Path, seed: int = 0, computes_in: str | None = None) -> Kernel:
    """Run both files. An error in the problem is a `UsageError`. One in the solution fails it."""
    try:
        given = _run(problem, "kernelbench_problem")
        reference, get_inputs = _built(given.Model, given.get_init_inputs, seed), given.get_inputs
        floats = [x for x in Call(*get_inputs()).tensors() if x.dtype in PRECISIONS]
    except Exception as error:
        raise UsageError(
            f"{problem} must define Model, get_inputs and get_init_inputs. It raised {error!r}."
        ) from error
    try:
        function = _built(
            _run(solution, "kernelbench_solution").ModelNew, given.get_init_inputs, seed
        )
    except (Exception, SystemExit) as error:
        raise RunFailed(f"{solution.name} raised {error!r}") from error

    def make(draw: Inputs) -> Call:
        return Call(*get_inputs())

    def centred(draw: Inputs) -> Call:
        return make(draw).map(lambda x: x - x.mean() if x.is_floating_point() and x.ndim else x)

    # Many problems draw from torch.rand, where a solution can leave out a ReLU unseen.
    makes = [make]
    if any(x.ndim and x.min() >= 0 for x in floats) and _is_defined(reference, centred):
        makes.append(centred)
    precision = PRECISIONS[floats[0].dtype] if floats else "fp32"
    return Kernel(function, reference, makes, precision=precision, computes_in=computes_in)


def _run(path: Path, name: str) -> Any:
    """Import a file. Triton reads a kernel's source through its module."""
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _built(kind: type[nn.Module], get_init_inputs: Callable[[], Any], seed: int) -> nn.Module:
    """The format is forward only. Dropout is turned off, since its masks can't be compared."""
    torch.manual_seed(seed)
    model = kind(*get_init_inputs()).requires_grad_(False)
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd | nn.MultiheadAttention | nn.RNNBase):
            module.eval()
    return model


def _is_defined(reference: nn.Module, make: Callable[[Any], Call]) -> bool:
    try:
        outputs = Call(reference(*make(None).args)).tensors()
    except Exception:
        return False
    return all(map(Tensor.all, map(Tensor.isfinite, outputs)))
