import pytest
import torch

from tests.gpu.pretend_card import PretendCard


@pytest.fixture
def pretend_card(monkeypatch):
    with PretendCard(monkeypatch) as card:
        yield card


@pytest.fixture
def card(request):
    """A real one where there is one. The test must have used it."""
    if not torch.cuda.is_available():
        pretend = request.getfixturevalue("pretend_card")
        yield
        assert pretend.operations
        return
    before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    yield
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > before
