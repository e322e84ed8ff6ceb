import pytest

from hwoptim import scan
from hwoptim.cpu import threads
from tests.optim.helpers import choose_backend

# "portable" is the Numba kernel as it runs where torch's C interface and OpenMP are out of reach.
BACKENDS = ["numba", "portable", "triton", "plain", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The portable back end only finds tensors and threads otherwise, which the layouts test."""
    for item in items:
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        if chosen.get("backend") == "portable" and item.path.name != "test_layouts.py":
            item.add_marker(pytest.mark.slow)


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    choose_backend(request.param, monkeypatch)
    if request.param == "portable":
        monkeypatch.setattr(scan, "fastest_reader", lambda: scan.read_in_python)
        monkeypatch.setattr(threads, "_gomp_parallel", lambda: None)
    return request.param


@pytest.fixture
def device(backend):
    """Asking for this runs a test on every back end."""
    return "cuda" if backend == "cuda" else "cpu"
