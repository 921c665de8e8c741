"""A real Prometheus on loopback."""

import json
import re
import shutil
import subprocess
from contextlib import contextmanager
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support.commands import ROOT
from tests.support.toys import LONG, free_port

ALERTS = ROOT / "docker/alerts.yaml"
needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs Prometheus"
)


def get(address, path):
    """The status and the text, or two `None` if nothing listens."""
    try:
        with build_opener(ProxyHandler({})).open(f"http://{address}{path}", timeout=LONG) as reply:
            return reply.status, reply.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()
    except URLError:
        return None, None


@contextmanager
def scraping(target, folder):
    """With our alert rules, which fire without delay here. Yields a function that asks a query,
    and gives each result's value by one of its labels."""
    folder.mkdir()
    (folder / "alerts.yaml").write_text(re.sub(r"for: \w+", "for: 0s", ALERTS.read_text()))
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "250ms"},
        "rule_files": ["alerts.yaml"],
        "scrape_configs": [{"job_name": "fedthorn", "static_configs": [{"targets": [target]}]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"

    def query(expression, by="site"):
        status, text = get(address, f"/api/v1/query?{urlencode({'query': expression})}")
        assert status in (200, 503, None), text
        results = json.loads(text)["data"]["result"] if status == 200 else []
        return {one["metric"].get(by): float(one["value"][1]) for one in results}

    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error"]
    command = ["prometheus", *options, f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            yield query
        finally:
            process.kill()
