import gc
import os
import random
import sys
import uuid
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

from fedthorn.client.deploy.lasting import VOUCHED_FOR, why_passing
from fedthorn.core.offline import stay_offline
from fedthorn.core.training import scoring
from tests.support.shortcuts import ALL_RESAMPLES, take_shortcuts

os.environ["OMP_NUM_THREADS"] = "1"  # the tests run side by side, each on one core
torch.set_num_threads(1)
stay_offline()
take_shortcuts()
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def state_homes(tmp_path_factory):
    """No test reads or spends the privacy budget of the user who runs it."""
    folder = tmp_path_factory.mktemp("state")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder))
        for name in ("FEDTHORN_STATE", "STATE_DIRECTORY"):
            patch.delenv(name, raising=False)
        if why_passing(folder):  # the tests run in a container, or /tmp is in memory
            patch.setenv(VOUCHED_FOR, "1")
        yield folder


@pytest.fixture(autouse=True)
def default_state(state_homes, monkeypatch):
    """Nor does a limit that one test sets hold in the next."""
    monkeypatch.setenv("XDG_STATE_HOME", str(home := state_homes / uuid.uuid4().hex))
    return home / "fedthorn"


@pytest.fixture
def full_bootstrap(monkeypatch):
    """For a test of intervals or of significance."""
    monkeypatch.setattr(scoring, "RESAMPLES", ALL_RESAMPLES)


@pytest.fixture(scope="session")
def shared_data():
    """A folder with the real MNIST, which is too large for the repository."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("FEDTHORN_TEST_DATA", default))
    if not (folder / "MNIST").is_dir():
        pytest.skip("MNIST is not at hand; set FEDTHORN_TEST_DATA to a folder that holds it")
    return folder


@pytest.fixture(scope="session")
def byzfl():
    """ByzFL's rules and attacks, without the plotting set-up that importing all of it runs."""
    package = sys.modules["byzfl"] = module_from_spec(find_spec("byzfl"))
    for part in ("aggregators", "attacks"):
        import_module(f"byzfl.{part}")
    return package


def pytest_collection_finish():
    gc.freeze()  # or every full search for cycles goes through all that was imported


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Or what a test draws would depend on which tests its worker happened to run before."""
    for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed(0)


pytest_runtest_call = pytest_runtest_setup


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI has every tool and data set, so a test that skips there fails, unless it needs a GPU."""
    report = yield
    if report.skipped and os.environ.get("CI") and "GPU" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", str(report.longrepr)
    return report
