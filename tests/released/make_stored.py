"""Run by the released FedThorn, in an empty folder: makes all that a user could have stored."""

import json
import os
import runpy
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from typer.testing import CliRunner

import fedthorn.core
from fedthorn.cli.main import app
from fedthorn.simulation.run import simulate


def stop_after_round_2(record):
    if record["round"] == 2:
        raise KeyboardInterrupt


if __name__ == "__main__":
    os.fsync = os.fstat  # nothing here has to outlast a cut of the power
    release, plan = Path(sys.argv[1]), json.loads(sys.argv[2])
    assert Path(fedthorn.core.__file__).is_relative_to(release), fedthorn.core.__file__
    moved = "config." * (release / "core/config").is_dir()
    load_scenario = import_module(f"fedthorn.core.{moved}scenario_file").load_scenario
    for example in plan.get("examples", []):
        runpy.run_path(str(release / "examples" / example / "make_data.py"), run_name="__main__")
    for name, pairs in plan["finished"].items():
        simulate(load_scenario(None, pairs), Path("finished", name), engine="local")
    for name in plan["stopped"]:
        with suppress(KeyboardInterrupt):
            scenario, out = load_scenario(None, plan["finished"][name]), Path("stopped", name)
            simulate(scenario, out, engine="local", on_round=stop_after_round_2)
    for command in plan["commands"]:
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert result.exit_code == 0, result.output
