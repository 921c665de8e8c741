"""`fedthorn server`, `client` and `assistant`, and the registration of all deployment commands."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedthorn.api.console import messages, results
from fedthorn.api.progress import Record, headline, print_description, print_summary, round_progress
from fedthorn.cli import kits
from fedthorn.cli.simulate import Overrides
from fedthorn.core.config.catalog import anchor
from fedthorn.core.config.limits import MAX_THREADS
from fedthorn.core.errors import InputError
from fedthorn.core.metrics import leading_metric
from fedthorn.core.wire.reasons import NO_REPLY, PASSED_OVER, gist
from fedthorn.server.report import write_report
from fedthorn.server.run_folder import RunFolder

if TYPE_CHECKING:
    from fedthorn.core.data.examples import Examples

KitFolder = Annotated[Path, typer.Argument(metavar="KIT", help="This party's kit.")]
Listen = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="Where to listen.",
        show_default="the kit's port, on all interfaces",
    ),
]
OwnModel = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="This site's copy of a custom model, or hf:NAME or timm:NAME."
    ),
]
OwnLoss = Annotated[
    str | None, typer.Option(metavar="MODULE:FUNCTION", help="This site's copy of a custom loss.")
]
Drill = Annotated[str | None, typer.Option(metavar="NAME", help="Be Byzantine, for a drill.")]
OwnKey = Annotated[
    Path | None, typer.Option(help="A key that this site made.", show_default="the kit's")
]
Uplink = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Whom to join.", show_default="the kit's")
]
Device = Annotated[str | None, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Threads = Annotated[
    int | None, typer.Option(min=1, max=MAX_THREADS, help="CPU threads to train with.")
]
Wait = Annotated[
    float, typer.Option(min=0, help="Seconds without the server after which to give up.")
]


Strict = Annotated[
    bool, typer.Option("--strict", help="Do not join if the data looks wrong, as in another unit.")
]
OwnData = Annotated[
    str | None,
    typer.Option(
        metavar="PATH", help="This site's data.", show_default="its shard of the named data set"
    ),
]
DataDir = Annotated[Path | None, typer.Option(help="Where the named data set is on this machine.")]

NEWEST_TESTED_FLOWER = "1.42.0"


def register(app: typer.Typer) -> None:
    for command in (kits.provision, server, check, client, assistant, kits.keygen):
        app.command(rich_help_panel="Deployment")(command)
    app.add_typer(kits.app, name="kits", rich_help_panel="Deployment")


def server(
    kit: KitFolder,
    out: Annotated[Path, typer.Option(help="The run folder.")],
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out, if there is one.")
    ] = False,
    overrides: Overrides = None,
    listen: Listen = None,
) -> None:
    """Run a federation. Clients may join before or after it starts."""
    with service("stopped; to go on, run the same command with --resume"):
        from fedthorn.server.deploy.plan import ServerPlan

        folder = RunFolder(out)
        folder.check(resume)
        plan = ServerPlan.read(kit, overrides=overrides or [], listen=listen, notify=say)

        from fedthorn.server.deploy.serve import serve

        title = plan.scenario.strategy.name.rpartition(":")[2]
        tell_of_clients = client_news(plan.client_names)
        with round_progress(title, plan.scenario.rounds) as show_progress:

            def on_round(record: Record) -> None:
                tell_of_clients(record)
                show_progress(record)

            summary = serve(
                plan,
                folder,
                resume=resume,
                on_round=on_round,
                on_start=print_description,
                notify=say,
            )
    print_summary(summary, write_report(out))


def client(
    kit: KitFolder,
    data: OwnData = None,
    model: OwnModel = None,
    loss: OwnLoss = None,
    attack: Drill = None,
    key: OwnKey = None,
    address: Uplink = None,
    data_dir: DataDir = None,
    device: Device = None,
    threads: Threads = None,
    wait: Wait = 3600,
    strict: Strict = False,
) -> None:
    """Join a federation, and train until its run is over. Needs no inbound port."""
    with service("stopped"):
        from fedthorn.client.deploy import join
        from fedthorn.client.deploy.kit_scenario import read_scenario
        from fedthorn.client.deploy.load import Party, load_client
        from fedthorn.core.kits.kit import Kit

        own = Kit.open(kit, "client")
        connection = join.connect(own, address=address, key=key)
        data, model, loss, attack = _anchored(data, model, loss, attack)
        local = {"data.dir": data_dir and str(data_dir), "model.name": model, "attack.name": attack}
        local |= {"train.loss": loss}
        scenario = read_scenario(own, local | {"train.device": device, "train.threads": threads})
        site = load_client(own, scenario, data=data, drill=attack is not None)
        _check_data(site.examples, data, strict)
        party = Party.of_site(site)
        _introduce(own.uplink.name, party.description, scenario.attack.name)
        join.take_part(own, connection, party, wait=wait, notify=say)
    results.print("The run is over.")


def check(
    kit: KitFolder,
    data: OwnData = None,
    model: OwnModel = None,
    loss: OwnLoss = None,
    attack: Drill = None,
    key: OwnKey = None,
    address: Uplink = None,
    data_dir: DataDir = None,
    device: Device = None,
) -> None:
    """Test a site's data, model and connection before the run. No value leaves the site."""
    with service("stopped"):
        from fedthorn.client.deploy import join
        from fedthorn.client.deploy.check import check_connection, check_data, refuse_serious
        from fedthorn.client.deploy.kit_scenario import read_scenario
        from fedthorn.client.deploy.load import Party, load_client
        from fedthorn.core.data.checks import log_findings
        from fedthorn.core.kits.kit import Kit

        own = Kit.open(kit, "client")
        connection = join.connect(own, address=address, key=key)
        data, model, loss, attack = _anchored(data, model, loss, attack)
        local = {"data.dir": data_dir and str(data_dir), "model.name": model, "attack.name": attack}
        local |= {"train.loss": loss}
        scenario = read_scenario(own, local | {"train.device": device})
        party = Party.of_site(site := load_client(own, scenario, data=data, drill=False))
        results.print(f"The data loads and the model trains: {party.description}.")
        findings, trouble = (
            check_data(site.examples, data),
            check_connection(connection, party.signature),
        )
    if trouble is None:
        results.print(f"{connection.address} would admit {own.uplink.name}.")
    log_findings(findings)
    if trouble is not None:
        if trouble.serious:
            raise InputError(trouble.text)
        log_findings([trouble])
    refuse_serious(findings)
    results.print("The data passes." if trouble else "All is in order.")


def assistant(
    kit: KitFolder,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="Private data of its own, for the student.")
    ] = None,
    model: OwnModel = None,
    loss: OwnLoss = None,
    assistant_model: OwnModel = None,
    rule: Annotated[
        str | None, typer.Option(metavar="MODULE:NAME", help="This site's copy of a custom rule.")
    ] = None,
    attack: Drill = None,
    key: OwnKey = None,
    address: Uplink = None,
    listen: Listen = None,
    device: Device = None,
    threads: Threads = None,
    wait: Wait = 3600,
    strict: Strict = False,
) -> None:
    """Be a FedTA assistant: join the server, and serve a group of devices."""
    with service("stopped"):
        from fedthorn.client.deploy import join
        from fedthorn.client.deploy.kit_scenario import read_scenario
        from fedthorn.core.kits.kit import Kit

        own = Kit.open(kit, "assistant")
        connection = join.connect(own, address=address, key=key)
        data, model, medium, loss = _anchored(data, model, assistant_model, loss)
        rule, attack = _anchored(rule, attack)
        local = {"model.name": model, "model.assistant": medium, "attack.name": attack}
        local |= {"strategy.assistant_rule.name": rule, "train.device": device}
        scenario = read_scenario(own, local | {"train.threads": threads, "train.loss": loss})

        from fedthorn.client.deploy.load import Party, load_assistant
        from fedthorn.server.deploy.devices import host_devices

        middle = load_assistant(own, scenario, data=data, drill=attack is not None)
        _check_data(middle.private, data, strict)
        student, timeout = middle.learners["student"], scenario.federation.join_timeout
        with host_devices(own, student, listen=listen, join_timeout=timeout, notify=say) as devices:
            party = Party.of_assistant(middle, devices)
            _introduce(own.uplink.name, party.description, scenario.attack.name)
            join.take_part(own, connection, party, wait=wait, notify=say)
    results.print("The run is over.")


def _check_data(examples: "Examples | None", origin: str | None, strict: bool) -> None:
    from fedthorn.client.deploy.check import check_data, refuse_serious
    from fedthorn.core.data.checks import log_findings

    log_findings(findings := check_data(examples, origin))
    if strict:
        refuse_serious(findings)


def _introduce(name: str, description: str, attack: str) -> None:
    say(f"{name} is ready: {description}")
    if attack != "none":
        say(f"this is a drill: it attacks with {attack}")


def _anchored(*names: str | None) -> list[str | None]:
    return [name and anchor(name, Path()) for name in names]


@contextmanager
def service(last_words: str) -> Iterator[None]:
    """Makes SIGTERM unwind as Ctrl-C does, also for a container's first process."""
    # gRPC's own log would repeat each failed handshake, beside our one line about it.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "flwr":
            raise
        raise InputError(
            f"deployment needs {error.name}, which Flower {version('flwr')} lacks or has changed; "
            f"install flwr=={NEWEST_TESTED_FLOWER}, or a newer FedThorn"
        ) from None
    except (KeyboardInterrupt, SystemExit):
        say(last_words)
        raise
    finally:
        signal.signal(signal.SIGTERM, before)


def say(line: str) -> None:
    messages.print(f"{time.strftime('%H:%M:%S')} {line}")


def client_news(names: Callable[[], Mapping[int, str]]) -> Callable[[Record], None]:
    """Tells when a client's standing changes, and what the sites say of the model."""
    standing: dict[str, str] = {}

    def tell(record: Record) -> None:
        name_of, prefix = names(), f"round {record['round']}:"
        assistants = record.get("tiers", {}).get("assistants", [])
        outcomes = [(f"assistant-{one['id']}", one["reason"]) for one in assistants]
        outcomes += [(name_of.get(c["id"], str(c["id"])), c["reason"]) for c in record["clients"]]
        for name, reason in outcomes:
            # Neither the same reason with other figures is news, nor that another was picked.
            said = "" if reason is None or reason in PASSED_OVER else gist(reason)
            if said != standing.get(name, ""):
                news = {"": "is accepted again", NO_REPLY: "did not reply in time"}
                say(f"{prefix} {name} {news.get(said, f'is refused: {reason}')}")
            standing[name] = said
        if sites := record.get("sites"):
            claims = ", ".join(
                f"{name_of.get(site['id'])} {headline(site, leading_metric(record))}"
                for site in sites
            )
            say(f"{prefix} on their own data, sites report: {claims}")

    return tell
