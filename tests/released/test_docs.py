"""The docs' links lead somewhere, and the tutorial and the operator's page do what they say."""

import json
import os
import re
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from fedthorn.api import load_model
from tests.server.export.support import check_agree
from tests.support.commands import (
    BIN,
    ROOT,
    end_marked_processes,
    marked_environment,
    summary_of,
)
from tests.support.network import Machine
from tests.support.pages import code_blocks

PAGES = [
    page
    for pattern in ("*.md", "docs/*.md", "examples/*/README.md", "benchmarks/**/*.md")
    for page in ROOT.glob(pattern)
]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_named_source_files_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
    folders = "cli|client|core|server|simulation|strategies|tests|benchmarks"
    for path in re.findall(rf"[` ]((?:{folders})/[\w/]*(?:\.py)?)[` ]", text):
        assert (ROOT / path).exists(), path


def follow(commands, folder):
    """Runs a page's commands in one shell, on a network of their own. Gives what they printed."""
    environment = marked_environment(folder) | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    with ExitStack() as stack:
        stack.callback(end_marked_processes, folder)
        script = [*Machine(stack).prefix, "sh", "-ec", "".join(commands)]
        log = stack.enter_context((folder / "terminal.log").open("w"))
        streams = {"stdout": log, "stderr": log}
        done = subprocess.run(script, cwd=folder, env=environment, timeout=900, **streams)
    said = (folder / "terminal.log").read_text()
    assert done.returncode == 0 and "Traceback" not in said, said
    return said


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    (scenario,) = code_blocks("tutorial.md", "toml")
    (tmp_path / "first.toml").write_text(scenario)
    follow(code_blocks("tutorial.md", "sh"), tmp_path)
    plain, defended, deployed = (
        summary_of(tmp_path / "runs" / n) for n in ("plain", "defended", "deployed")
    )
    assert plain["accuracy"] < 0.25 and defended["accuracy"] > 0.9
    assert defended["flagged"] == defended["attackers"]
    assert deployed["model_sha256"] == defended["model_sha256"]


@pytest.mark.system
def test_the_operators_page(tmp_path):
    shutil.copy(ROOT / "examples/readmissions/make_data.py", tmp_path)
    for file, language in {"readmissions.toml": "toml", "serve.py": "python"}.items():
        (content,) = code_blocks("operating.md", language)
        (tmp_path / file).write_text(content)
    # Where the page says "once the server has loaded its data", a reader waits.
    pause = "until fedthorn status runs/q1 2>&1 | grep -q 'to join'; do kill -0 $!; sleep 1; done\n"
    blocks = code_blocks("operating.md", "sh")
    said = follow([one + pause * ("server.log" in one) for one in blocks], tmp_path)

    for site in ("north", "east", "south"):
        assert re.search(rf"^{site} +not-joined", said, re.M)
        assert re.search(rf'^fedthorn_site_connected{{.*site="{site}".*}} 0', said, re.M)
    assert "All is in order." in said and "20 of 20 finished" in said
    assert said.count("Verified.") == 2 and said.count("The run is over.") == 6

    (stays := tmp_path / "stays.csv").write_text(
        "age,ward,admitted,sodium\n88,cardiology,2025-03-30,131\n31,surgery,2025-03-31,\n"
    )
    served = json.loads(re.search(r'\{"pr.*?\}', said)[0])
    check_agree(served, load_model(tmp_path / "runs/q1").predict(stays))
    assert served["prediction"] == ["yes", "no"]

    first, second = (summary_of(tmp_path / "runs" / name) for name in ("q1", "q2"))
    assert first["auroc"] > 0.8 and "geriatrics" in said
    assert second["from_run"]["model_sha256"] == first["model_sha256"]
    assert second["from_run"]["difference"] > 0 and (tmp_path / "q2.onnx").exists()
