import os
from importlib.util import find_spec

import pytest

from hwoptim import backends, survey
from hwoptim.cpu import threads

# "portable" is the Numba kernel as it runs where torch's C interface and OpenMP are out of reach.
BACKENDS = ["numba", "portable", "triton", "plain", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    if request.param == "triton":
        if not (find_spec("triton") and os.environ.get("TRITON_INTERPRET")):
            pytest.skip("needs Triton's interpreter")
        monkeypatch.setitem(backends.KERNEL_MODULES, "cpu", "hwoptim.cuda.kernel")
    elif request.param == "plain":
        monkeypatch.delitem(backends.KERNEL_MODULES, "cpu")
    elif request.param == "portable":
        monkeypatch.setattr(survey, "fastest_survey", lambda: survey.portable_survey)
        monkeypatch.setattr(threads, "_gomp_parallel", lambda: None)
    return request.param


@pytest.fixture
def device(backend):
    """Asking for this runs a test on every back end."""
    return "cuda" if backend == "cuda" else "cpu"
