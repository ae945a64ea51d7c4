import contextlib

import pytest
from deploy.support import Federation
from jax_leaves.support import quick_compilation

from fedcontract.jax import devices

collect_ignore = ["every_algorithm.py"]


@pytest.fixture(autouse=True)
def _compile_quickly(request):
    is_usual = request.node.get_closest_marker("usual_compiler")
    with contextlib.nullcontext() if is_usual else quick_compilation():
        yield


@pytest.fixture
def set_memory(monkeypatch):
    """Sets the bytes that the device reports, which a CPU does not do."""
    return lambda size: monkeypatch.setattr(devices, "memory", lambda: size)


@pytest.fixture
def federation():
    with Federation() as federation:
        yield federation
