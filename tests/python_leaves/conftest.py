import pytest

import fedcontract as fc


@pytest.fixture(scope="session")
def warm():
    """Local executors by their number of workers. Their processes are started only once."""
    executors = {workers: fc.framework.LocalExecutor(workers=workers) for workers in (1, 4)}
    yield executors
    for executor in executors.values():
        executor.close()


@pytest.fixture(params=["reference", "local"])
def executor(request, warm):
    executor = warm[4] if request.param == "local" else fc.framework.ReferenceExecutor()
    with fc.framework.use_context(fc.framework.ExecutionContext(executor)):
        yield executor


@pytest.fixture
def local(warm):
    with fc.framework.use_context(fc.framework.ExecutionContext(warm[1])):
        yield warm[1]
