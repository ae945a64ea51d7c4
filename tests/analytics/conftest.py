import types

import pytest
from analytics.sites import patients, serving

import fedcontract as fc


@pytest.fixture(scope="session")
def pooled():
    return patients()


@pytest.fixture(scope="session")
def table(pooled):
    return fc.simulation.datasets.from_table(pooled, "site")


@pytest.fixture(scope="session")
def consortium(pooled, table, tmp_path_factory):
    """Four real site processes, which hold the rows of `pooled` and of `table`."""
    with serving(dict(list(pooled.groupby("site"))), tmp_path_factory.mktemp("sites")) as server:
        yield types.SimpleNamespace(clients=server.clients, pooled=pooled, table=table)


@pytest.fixture
def _repeatable_noise():
    context = fc.framework.ExecutionContext(fc.framework.LocalExecutor(), seed=0, noise_key=0)
    with fc.framework.use_context(context):
        yield
