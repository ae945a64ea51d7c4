import pytest
from flower import support

import fedcontract as fc
from fedcontract.flower.simulation import backends


class Lasting(fc.framework.LocalExecutor):
    def close(self):
        """Stay open for the next run."""


@pytest.fixture(scope="module")
def _lasting():
    """Local executors by their number of workers."""
    executors = {workers: Lasting(workers=workers) for workers in (1, 2)}
    yield executors
    for executor in executors.values():
        fc.framework.LocalExecutor.close(executor)


@pytest.fixture
def warm_workers(_lasting, monkeypatch):
    """Simulations take over earlier ones' workers, whose start is most of a small run's cost."""

    def executor(workers):
        return _lasting.get(workers) or fc.framework.LocalExecutor(workers=workers)

    monkeypatch.setattr(backends, "LocalExecutor", executor)


@pytest.fixture(params=["virtual", "edge"])
def engine(request):
    """Runs the test once on virtual clients, and once on clients that dial a server."""
    return getattr(support, request.param)
