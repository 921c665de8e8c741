"""The docs' links lead somewhere, and the tutorial does what it says."""

import os
import re
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.commands import BIN, ROOT, end_marked_processes, marked_environment, summary_of
from tests.support.network import Machine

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


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    text = (ROOT / "docs/tutorial.md").read_text()
    (scenario,), commands = (
        re.findall(rf"```{kind}\n(.*?)```", text, re.S) for kind in ("toml", "sh")
    )
    (tmp_path / "first.toml").write_text(scenario)
    environment = marked_environment(tmp_path) | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    with ExitStack() as stack:
        stack.callback(end_marked_processes, tmp_path)
        script = [*Machine(stack).prefix, "sh", "-ec", "".join(commands)]
        subprocess.run(script, cwd=tmp_path, env=environment, check=True, timeout=900)
    plain, defended, deployed = (
        summary_of(tmp_path / "runs" / n) for n in ("plain", "defended", "deployed")
    )
    assert plain["accuracy"] < 0.25 and defended["accuracy"] > 0.9
    assert defended["flagged"] == defended["attackers"]
    assert deployed["model_sha256"] == defended["model_sha256"]
