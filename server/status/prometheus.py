"""A run's status over HTTP: as Prometheus metrics, and as a health check."""

import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from typing import Any, get_args

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedthorn.core.kits.address import Address
from fedthorn.core.log import log
from fedthorn.core.status.snapshot import OwnState, SiteStatus, Status
from fedthorn.core.transport.superlink import require_free

LONGEST_FAREWELL = 60.0
_SITE_LABELS = ("site", "id", "role")

_OF_RUN: dict[str, tuple[str, Callable[[Status], float | None]]] = {
    "rounds_finished": ("The rounds that are saved.", lambda run: run.round),
    "rounds_planned": ("The scenario's rounds.", lambda run: run.rounds),
    "round_seconds": ("How long a round takes.", lambda run: run.round_seconds),
    "remaining_seconds": ("The time left, at that pace.", lambda run: run.seconds_left),
    "last_round_timestamp_seconds": ("When the last round ended.", lambda run: run.round_ended),
    "model_unchanged": (
        "Whether the last round left the model as it was.",
        lambda run: run.note is not None,
    ),
    "epsilon_limit": ("The scenario's privacy budget.", lambda run: run.epsilon_limit),
}
_OF_SITE: dict[str, tuple[str, Callable[[SiteStatus], float | None]]] = {
    "site_connected": (
        "Whether it is connected to this server. A revoked one has no value.",
        lambda site: (
            None if site.connection in (None, "revoked") else site.connection == "connected"
        ),
    ),
    "site_last_answer_round": (
        "The round of its last answer.",
        lambda site: site.last_answer.round if site.last_answer else None,
    ),
    "site_last_answer_timestamp_seconds": (
        "When its last answer came.",
        lambda site: site.last_answer.time if site.last_answer else None,
    ),
    "site_epsilon": ("The privacy that it says it has spent.", lambda site: site.epsilon),
    "site_updates_total": ("Its updates.", lambda site: site.updates),
    "site_refusals_total": ("Its refused updates.", lambda site: site.refusals),
}


def metrics_of(run: Status) -> Iterator[Metric]:
    """What is not known has no sample."""
    states = [((state,), state == run.state) for state in get_args(OwnState)]
    yield _family("state", "The run's state.", ["state"], states)
    for name, (text, value_of) in _OF_RUN.items():
        yield _family(name, text, [], [((), value_of(run))])
    scores = [((run.score.metric,), run.score.value)] if run.score else []
    yield _family("score", "The leading metric on the test set.", ["metric"], scores)
    waits = [((run.waiting.reason,), 1)] if run.waiting else []
    yield _family("waiting", "What the server waits for.", ["reason"], waits)

    sites = [((site.name, str(site.id), site.role), site) for site in run.sites]
    for name, (text, own_value_of) in _OF_SITE.items():
        yield _family(name, text, _SITE_LABELS, [(key, own_value_of(one)) for key, one in sites])
    names = set(run.waiting.names if run.waiting else ())
    awaited = [(key, one.name in names) for key, one in sites if one.connection]
    yield _family("site_awaited", "Whether the server waits for it.", _SITE_LABELS, awaited)
    standings = [((*key, one.standing), 1) for key, one in sites if one.standing]
    yield _family("site_standing", "Its standing.", [*_SITE_LABELS, "standing"], standings)


def _family(
    name: str,
    text: str,
    labels: Sequence[str],
    samples: Iterable[tuple[Sequence[str], float | None]],
) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"fedthorn_{name}", text, labels=labels)
    for values, value in samples:
        if value is not None:
            family.add_metric(values, float(value))
    return family


class _Scraped(Collector):
    def __init__(self, status: Callable[[], Status]) -> None:
        self.status, self._times = status, deque[float](maxlen=2)
        self._has_told_the_end = threading.Event()

    def collect(self) -> Iterator[Metric]:
        self._times.append(time.monotonic())
        yield from metrics_of(status := self.status())
        if status.is_over:
            self._has_told_the_end.set()

    def wait_for_last_scrape(self) -> None:
        """Or Prometheus would never learn the result, and take a finished run for a dead one."""
        if len(times := list(self._times)) == 2 and self.status().state in ("finished", "failed"):
            interval = times[1] - times[0]
            overdue = times[1] + 2 * interval - time.monotonic()
            if self._has_told_the_end.wait(min(overdue, LONGEST_FAREWELL)):
                time.sleep(0.2)  # for the response to reach the wire


class _Handler(MetricsHandler):
    server: "_Server"
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self.registry = self.server.registry
            super().do_GET()
        elif path == "/healthz":
            status = self.server.scraped.status()
            code = HTTPStatus.OK if status.is_well else HTTPStatus.SERVICE_UNAVAILABLE
            self._say(code, status.state)
        else:
            self._say(HTTPStatus.NOT_FOUND, "there are /metrics and /healthz")

    def _say(self, code: HTTPStatus, line: str) -> None:
        self.send_response(code)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        self.wfile.write(f"{line}\n".encode())


class _Server(ThreadingTCPServer):
    """Python's `HTTPServer` would look up this machine's name."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, address: Address, status: Callable[[], Status]) -> None:
        self.scraped, self.registry = _Scraped(status), CollectorRegistry()
        self.registry.register(self.scraped)
        ProcessCollector(registry=self.registry)
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        self.address_family = found[0][0]
        super().__init__((address.host, address.port), _Handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(error := sys.exception(), OSError):  # as when a caller hangs up
            log.warning("could not answer a request for metrics: %r", error)


@contextmanager
def serving(address: Address, status: Callable[[], Status]) -> Iterator[None]:
    require_free(address, "--metrics")
    with _Server(address, status) as server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            server.scraped.wait_for_last_scrape()
            server.shutdown()
