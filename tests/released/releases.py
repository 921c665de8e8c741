"""A release is taken from git, and makes its files anew, so that hashes compare on this CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from tests.support.commands import ROOT


def released(commit, tmp_path_factory, worker_id, plan_for):
    """The folder with its source in `fedthorn`, and what it stored in `stored`.

    `plan_for(folder)` writes the inputs, and says what to store. Parallel tests share the result.
    """
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / commit
    with FileLock(f"{folder}.lock"):
        if not (folder / "complete").exists():
            for made in (source := folder / "fedthorn", folder / "stored"):
                made.mkdir(parents=True)
            archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
            subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
            (folder / "stored/empty.toml").touch()
            script, plan = Path(__file__).with_name("make_stored.py"), json.dumps(plan_for(folder))
            subprocess.run(
                [sys.executable, "-P", script, source, plan],
                cwd=folder / "stored",
                env=os.environ | {"PYTHONPATH": str(folder)},
                check=True,
            )
            (folder / "complete").touch()
    return folder
