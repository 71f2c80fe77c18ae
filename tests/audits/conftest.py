import pytest

from tests.audits import kernels
from tests.training.saboteur import installing


@pytest.fixture(autouse=True)
def _kernels(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ORTHOTRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
    with installing(kernels.__name__, tmp_path_factory.mktemp("site"), monkeypatch):
        yield
