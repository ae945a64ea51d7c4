import pytest
from deploy.support import Federation


@pytest.fixture
def federation():
    with Federation() as federation:
        yield federation
