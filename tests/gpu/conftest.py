import pytest

from tests.helpers import FREE


@pytest.fixture(scope="session")
def tiny(tiny):
    return tiny | FREE
