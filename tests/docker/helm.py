"""The chart's manifests, as Helm renders them."""

import json
import shutil
import subprocess

import pytest
import yaml

from tests.support.commands import ROOT

CHART = ROOT / "docker/chart"


def require(*programs):
    if missing := [one for one in programs if not shutil.which(one)]:
        pytest.skip(f"there is no {', '.join(missing)}")


def template(release, **values):
    require("helm")
    command = ["helm", "template", release, CHART, "--values", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def rendered(release, **values):
    done = template(release, **values)
    assert done.returncode == 0, done.stderr
    return done.stdout


def by_kind(manifests):
    return {one["kind"]: one for one in yaml.safe_load_all(manifests)}


def pod_of(manifests):
    return by_kind(manifests)["Job"]["spec"]["template"]["spec"]
