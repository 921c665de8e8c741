import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(scope="session", params=["barred", pytest.param("bare", marks=pytest.mark.install)])
def python(request, tmp_path_factory):
    """Ours, in which the application bars torch and FedThorn, or one that has neither."""
    if request.param == "barred":
        return sys.executable
    venv.create(folder := tmp_path_factory.mktemp("bare"))
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "-q", "--no-compile", "onnxruntime", "numpy"], check=True)
    return folder / "bin/python"


@pytest.fixture
def serve(python, tmp_path):
    def serve(model, feed):
        files = tmp_path / "feed.npz", tmp_path / "answers.npz"
        arrays = [one.astype(str) if one.dtype == object else one for one in feed.values()]
        np.savez(files[0], *arrays, names=list(feed))
        script = Path(__file__).with_name("application.py")
        subprocess.run([python, "-I", script, model, *files], check=True)
        return dict(np.load(files[1]))

    return serve
