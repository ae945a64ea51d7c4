import pytest

import fedcontract as fc

EXECUTORS = {
    "reference": fc.framework.ReferenceExecutor,
    "local": fc.framework.LocalExecutor,
}


@pytest.fixture(params=EXECUTORS)
def executor(request):
    """Runs the test once on each executor."""
    executor = EXECUTORS[request.param]()
    with fc.framework.use_context(fc.framework.ExecutionContext(executor)):
        yield executor
    executor.close()
