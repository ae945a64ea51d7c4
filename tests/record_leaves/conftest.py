import logging

import pytest


@pytest.fixture
def ways(caplog):
    """Gives the way that each leaf has taken so far. Results alone cannot show it."""
    caplog.set_level(logging.DEBUG, "fedcontract")
    return lambda: [x.partition(" runs ")[2] for x in caplog.messages if x.startswith("records:")]
