"""The package as users install it, away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv

import pytest

from tests.support import ROOT, summary_of

FOLDERS = ["cli", "simulation", "server", "client", "strategies", "core"]


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {file.parent for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")}
    assert set(listed) == {".".join(["fedthorn", *one.relative_to(ROOT).parts]) for one in found}


@pytest.mark.slow  # pip fetches setuptools to build it
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_simulates(tmp_path, origin):
    source = tmp_path / "source"
    subprocess.run(["git", "clone", "--quiet", ROOT, source], check=True)
    wanted = f"git+{source.as_uri()}"
    if origin == "wheel":
        build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source]
        subprocess.run(build, check=True)
        (wanted,) = tmp_path.glob("*.whl")

    # The new environment borrows our dependencies, but not our link to the checkout.
    venv.create(tmp_path / "env", with_pip=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    subprocess.run([tmp_path / "env/bin/pip", "install", "--no-deps", wanted], check=True)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)

    plain = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    where = [tmp_path / "env/bin/python", "-c", "import fedthorn.core as c; print(c.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path, env=plain, text=True).startswith(
        str(packages)
    )
    subprocess.run([tmp_path / "env/bin/fedthorn", "simulate"], cwd=tmp_path, env=plain, check=True)
    assert summary_of(tmp_path / "runs/demo-1")["accuracy"] > 0.9
    assert (tmp_path / "runs/demo-1/report.html").exists()
