import jax
import pytest
from deploy.support import Federation

from fedcontract.jax import devices

collect_ignore = ["every_algorithm.py"]


@pytest.fixture(autouse=True)
def _compile_quickly():
    """These programs are tiny, so nearly all of a test's time would go into optimising them."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def set_memory(monkeypatch):
    """Sets the bytes that the device reports, which a CPU does not do."""
    return lambda size: monkeypatch.setattr(devices, "memory", lambda: size)


@pytest.fixture
def federation():
    with Federation() as federation:
        yield federation
