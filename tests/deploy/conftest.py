import pytest

from tests.deploy.toys import Toys


@pytest.fixture
def toys():
    with Toys() as federation:
        yield federation
