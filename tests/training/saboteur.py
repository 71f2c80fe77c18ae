"""A third party's plugin that does to a run what the world does: signals, crashes, bad kernels."""

import os
import signal
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch

import orthotrain
from orthotrain.registry import default_registry
from tests.training.runs import ROOT

rmsnorm = orthotrain.BUILT_IN_OPS["rmsnorm"].reference


@dataclass
class Options:
    step: int = 0  # at which the signal is sent
    signal: str = "SIGTERM"
    raises: bool = False  # in place of a signal


class Saboteur(orthotrain.Listener):
    def on_step(self, run, metrics):
        options = default_registry().options("saboteur", run.config.plugins)
        if run.step != options.step:
            return
        if options.raises:
            raise KeyError("the listener's own fault")
        os.kill(os.getpid(), signal.Signals[options.signal])


def right(x, weight, bias=None, *, eps=1e-5):
    return rmsnorm(x, weight, bias, eps=eps)


def wrong(x, weight, bias=None, *, eps=1e-5):
    return 1.05 * rmsnorm(x, weight, bias, eps=eps)


def greedy(x, weight, bias=None, *, eps=1e-5):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 3.00 GiB.")


def raises_in_rank_1(x, weight, bias=None, *, eps=1e-5):
    if torch.distributed.get_rank() == 1:
        raise KeyError("the kernel's own fault")
    threading.Event().wait()  # as a rank does that waits for its peer in NCCL


def dies_in_rank_1(x, weight, bias=None, *, eps=1e-5):
    if torch.distributed.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return rmsnorm(x, weight, bias, eps=eps)


@orthotrain.hookimpl
def orthotrain_implementations():
    functions = right, wrong, greedy, raises_in_rank_1, dies_in_rank_1
    return [orthotrain.Implementation("rmsnorm", one.__name__, one) for one in functions]


@orthotrain.hookimpl
def orthotrain_ops():
    return [orthotrain.Op(name="double", reference=lambda x: 2 * x, cases=list)]


@orthotrain.hookimpl
def orthotrain_listeners(run):
    return [Saboteur()]


@orthotrain.hookimpl
def orthotrain_options():
    return Options


@orthotrain.hookimpl
def orthotrain_config_path():
    return f"file://{ROOT}/tests/training/saboteur_conf"


@pytest.fixture(name="saboteur")
def installed(tmp_path_factory, monkeypatch):
    with installing(__name__, tmp_path_factory.mktemp("site"), monkeypatch):
        yield


@contextmanager
def installing(module, site, monkeypatch):
    """Installs a module's entry point, for this process and those that it starts."""
    name = module.rpartition(".")[2]
    info = site / f"{name}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[orthotrain]\n{name} = {module}\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", f"{site}{os.pathsep}{ROOT}", prepend=os.pathsep)
    default_registry.cache_clear()
    yield
    default_registry.cache_clear()
