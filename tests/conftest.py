import contextlib
import os
from multiprocessing import forkserver
from multiprocessing.context import BaseContext
from unittest import mock

import pytest
import torch
from hypothesis import settings

import tests.interpreter  # noqa: F401

pytest_plugins = ["tests.registry.installing"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# With a few small kernels to build, Inductor's preparations would take longer than the kernels.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

ON_REQUEST = {"network": "downloads a model", "slow": "repeats a quicker test at greater length"}
# Libraries that most ranks and jobs import, at a cost of seconds each time.
PRELOADED = ["tests.interpreter", "torch._dynamo", "torch.distributed.fsdp", "hydra", "pytest"]


@pytest.fixture(autouse=True, scope="session")
def _token_cache(tmp_path_factory):
    os.environ["ORTHOTRAIN_CACHE"] = str(tmp_path_factory.mktemp("tokens"))


@pytest.fixture(autouse=True, scope="session")
def _warm_workers(pytestconfig):
    """The server that forks this process's workers imports PRELOADED once for all of them.

    A command that a test starts as a process has a server of its own, as it has for users.
    """
    preload = BaseContext.set_forkserver_preload

    def start_server(context, modules):
        preload(context, [*PRELOADED, *modules])
        with contextlib.chdir(pytestconfig.rootpath):  # where it finds `tests`
            forkserver.ensure_running()

    with mock.patch.object(BaseContext, "set_forkserver_preload", start_server):
        yield


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        for marker, why in ON_REQUEST.items():
            if item.get_closest_marker(marker) and marker not in config.option.markexpr:
                item.add_marker(pytest.mark.skip(reason=f"{why}; run with -m {marker}"))
