import gc
import hashlib
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("whole", settings.get_profile("quick"))
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=5000)
settings.load_profile("quick")
_MODELS = os.path.join(os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache")), "huggingface")


def pytest_addoption(parser):
    parser.addoption("--all-opinfos", action="store_true", help="test every op of torch's OpInfo database")
    parser.addoption("--all-models", action="store_true", help="test every stock model in every form")


def pytest_collection_finish():
    gc.freeze()  # each measurement collects garbage first, and need not walk all that was imported


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def cache_home(tmp_path_factory, monkeypatch, request):
    """Each test has an empty cache on disk. Downloaded models stay where they are."""
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", _MODELS))
    folder = (
        tmp_path_factory.getbasetemp()
        / "caches"
        / hashlib.sha256(request.node.nodeid.encode()).hexdigest()[:16]
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    """Runs the test once for each device, as the default for new tensors."""
    if request.param == "cpu":
        yield "cpu"
    else:
        with torch.device(request.param):
            yield request.param


@pytest.fixture(scope="session")
def pools():
    """Of processes, for the tests that run on several ranks."""
    yield (started := {})
    for pool in started.values():
        pool.close()


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def no_tripwire(monkeypatch):
    """Hold the CPU to the rules for accelerators, whose storages have no copy-on-write tripwire."""
    monkeypatch.setattr("ftcheck._tape.storages.has_tripwire", lambda kind: False)
