import logging

import pytest

import fedcontract as fc


@pytest.fixture
def fusion_log(caplog):
    """Gives what fusion has logged so far."""
    caplog.set_level(logging.DEBUG, "fedcontract")
    return lambda: [line for line in caplog.messages if line.startswith("fuse:")]


@pytest.fixture
def fused(fusion_log):
    """Calls a computation on the local executor, and fails unless its clients were fused."""
    executor = fc.framework.LocalExecutor(workers=4)

    def call(computation, *args):
        with fc.framework.use_context(fc.framework.ExecutionContext(executor, seed=0)):
            result = computation(*args)
        assert fusion_log()
        assert [line for line in fusion_log() if not line.startswith("fuse: built")] == []
        return result

    yield call
    executor.close()


@pytest.fixture
def at_clients():
    """Turns a local computation into one that applies it at each client."""
    return lambda leaf: fc.federated_computation(
        lambda values: fc.federated_map(leaf, values),
        fc.FederatedType(leaf.type_signature.parameter, fc.CLIENTS),
    )
