import os
from pathlib import Path

import pytest
from hypothesis import settings

from fedthorn.core.offline import stay_offline

stay_offline()
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared_data():
    """A folder with the real MNIST, which is too large for the repository."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("FEDTHORN_TEST_DATA", default))
    if not (folder / "MNIST").is_dir():
        pytest.skip("MNIST is not at hand; set FEDTHORN_TEST_DATA to a folder that holds it")
    return folder
