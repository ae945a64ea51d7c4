import pytest
from flower import support


@pytest.fixture(params=["virtual", "edge"])
def engine(request):
    """Runs the test once on virtual clients, and once on clients that dial a server."""
    return getattr(support, request.param)
