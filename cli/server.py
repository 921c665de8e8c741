"""`fedthorn server`."""

from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Annotated

import typer

from fedthorn.api.progress import Terminal, headline
from fedthorn.cli.service import KitFolder, Listen, say, service
from fedthorn.cli.simulate import Overrides
from fedthorn.core.config.extras import require
from fedthorn.core.kits.address import Address
from fedthorn.core.metrics import leading_metric
from fedthorn.core.wire.reasons import LATE, NO_REPLY, NOT_PICKED
from fedthorn.server.observers import Observer, RunStart
from fedthorn.server.records import RoundRecord
from fedthorn.server.report import Reporter
from fedthorn.server.run_folder import RunFolder
from fedthorn.server.status.watcher import RunWatcher


def server(
    kit: KitFolder,
    out: Annotated[Path, typer.Option(help="The run folder.")],
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out, if there is one.")
    ] = False,
    overrides: Overrides = None,
    listen: Listen = None,
    metrics: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Serve /metrics for Prometheus, and /healthz, without TLS or a login.",
        ),
    ] = None,
) -> None:
    """Run a federation. Clients may join before or after it starts."""
    with service("stopped; to go on, run the same command with --resume"), ExitStack() as stack:
        from fedthorn.server.deploy.plan import ServerPlan

        folder, watcher = RunFolder(out), RunWatcher("server")
        folder.check(resume)
        if metrics is not None:  # first, so that a probe is answered while the data loads
            stack.enter_context(_serving_metrics(Address.parse(metrics), watcher))
            say(f"serving /metrics and /healthz on {metrics}")
        plan = ServerPlan.read(kit, overrides=overrides or [], listen=listen, notify=say)

        from fedthorn.server.deploy.serve import serve

        with Terminal(plan.scenario) as terminal:
            observers = [ClientNews(), Reporter(), terminal]
            serve(plan, folder, resume=resume, observers=observers, watcher=watcher, notify=say)


def _serving_metrics(address: Address, watcher: RunWatcher) -> AbstractContextManager[None]:
    require("prometheus_client", extra="metrics", by="--metrics")
    from fedthorn.server.status.prometheus import serving

    return serving(address, watcher.status)


class ClientNews(Observer):
    """Tells when a client's standing changes, and what the sites say of the model."""

    def on_start(self, run: RunStart) -> None:
        self._names = run.names
        self._last_codes: dict[str, str | None] = {}

    def on_round(self, record: RoundRecord) -> None:
        name_of, prefix = self._names(), f"round {record.round}:"
        outcomes = [(f"assistant-{one.id}", one) for one in record.assistants]
        outcomes += [(name_of.get(one.id, str(one.id)), one) for one in record.clients]
        news = {None: "is accepted again", NO_REPLY.code: "did not reply in time"}
        news[LATE.code] = "is slow, and its updates join later rounds"
        for name, outcome in outcomes:
            # Neither the same reason with other figures is news, nor that another was picked.
            code = None if outcome.code == NOT_PICKED.code else outcome.code
            code = code or (LATE.code if outcome.age else None)
            if code != self._last_codes.get(name):
                say(f"{prefix} {name} {news.get(code, f'is refused: {outcome.reason}')}")
            self._last_codes[name] = code
        if sites := record.figures.get("sites"):
            claims = ", ".join(
                f"{name_of.get(site['id'])} {headline(site, leading_metric(record.figures))}"
                for site in sites
            )
            say(f"{prefix} on their own data, sites report: {claims}")
