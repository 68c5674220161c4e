import pytest

from tests.fleet.nodes import Fleet


@pytest.fixture(scope="module")
def fleet(tiny_model):
    """Starts engines of the tiny model, and routers. They last as long as the test file."""
    with Fleet(tiny_model) as fleet:
        yield fleet
