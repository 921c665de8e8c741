"""Prints what the project depends on, with the extras that the arguments name."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = [one for name in sys.argv[1:] for one in project["optional-dependencies"][name]]
print(*project["dependencies"], *extras, sep="\n")
