"""What goes into the wheel."""

import tomllib

from tests.support.commands import ROOT

FOLDERS = ["cli", "api", "simulation", "server", "client", "strategies", "core"]


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {file.parent for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")}
    assert set(listed) == {".".join(["fedthorn", *one.relative_to(ROOT).parts]) for one in found}
