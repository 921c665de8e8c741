import pytest

from tests.support.toys import Toys


@pytest.fixture
def toys():
    with Toys() as federation:
        yield federation
