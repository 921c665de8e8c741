"""`fedthorn client`, `check` and `assistant`: the commands of those who join a server."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedthorn.api.console import results
from fedthorn.cli.service import KitFolder, Listen, say, service
from fedthorn.core.config.catalog import anchor
from fedthorn.core.config.limits import MAX_THREADS
from fedthorn.core.errors import InputError, RunError
from fedthorn.core.log import Notify

if TYPE_CHECKING:
    from fedthorn.core.config.scenario import Scenario
    from fedthorn.core.data.examples import Examples
    from fedthorn.core.kits.kit import Kit

KEYS = {
    "model": "model.name",
    "assistant_model": "model.assistant",
    "loss": "train.loss",
    "method": "train.method.name",
    "rule": "strategy.assistant_rule.name",
    "attack": "attack.name",
    "data_dir": "data.dir",
    "device": "train.device",
    "threads": "train.threads",
}
"""The key of the kit's scenario that each option takes the place of."""

OwnModel = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="This site's copy of a custom model, or hf:NAME or timm:NAME."
    ),
]
OwnLoss = Annotated[
    str | None, typer.Option(metavar="MODULE:FUNCTION", help="This site's copy of a custom loss.")
]
OwnMethod = Annotated[
    str | None, typer.Option(metavar="MODULE:NAME", help="This site's copy of a custom method.")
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


Strict = Annotated[bool, typer.Option("--strict", help="Do not join if any check warns.")]
IgnoreChecks = Annotated[
    bool, typer.Option("--ignore-checks", help="Go on although a column looks like another unit.")
]
OwnData = Annotated[
    str | None,
    typer.Option(
        metavar="PATH", help="This site's data.", show_default="its shard of the named data set"
    ),
]
DataDir = Annotated[Path | None, typer.Option(help="Where the named data set is on this machine.")]
ViaProxy = Annotated[
    str | None,
    typer.Option(metavar="URL", envvar="FEDTHORN_PROXY", help="An HTTP proxy to connect through."),
]
Epsilon = Annotated[
    float | None, typer.Option(help="This site's own privacy budget, if it is stricter.")
]
Delta = Annotated[float | None, typer.Option(help="This site's own delta, if it is stricter.")]
RaiseEpsilon = Annotated[
    float | None,
    typer.Option(metavar="N", help="Loosen the limit that the state folder holds to this epsilon."),
]
StateFolder = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        envvar=["FEDTHORN_STATE", "STATE_DIRECTORY"],
        show_envvar=False,
        help="Where this site's privacy limit, and what it has spent, are kept.",
        show_default="~/.local/state/fedthorn",
    ),
]


def client(
    context: typer.Context,
    kit: KitFolder,
    data: OwnData = None,
    model: OwnModel = None,
    loss: OwnLoss = None,
    method: OwnMethod = None,
    attack: Drill = None,
    key: OwnKey = None,
    address: Uplink = None,
    data_dir: DataDir = None,
    device: Device = None,
    threads: Threads = None,
    wait: Wait = 3600,
    strict: Strict = False,
    ignore_checks: IgnoreChecks = False,
    out: Annotated[
        Path | None, typer.Option(help="A folder for this site's log, receipts and final model.")
    ] = None,
    proxy: ViaProxy = None,
    epsilon: Epsilon = None,
    delta: Delta = None,
    raise_epsilon: RaiseEpsilon = None,
    state: StateFolder = None,
) -> None:
    """Join a federation, and train until its run is over. Needs no inbound port."""
    with service("stopped"), ExitStack() as stack:
        from fedthorn.client.deploy import join
        from fedthorn.client.deploy.budget import Budget
        from fedthorn.client.deploy.load import Party, load_client
        from fedthorn.client.deploy.mail import SiteMail
        from fedthorn.client.deploy.site_folder import LOG, SiteFolder
        from fedthorn.core.audit import receipts
        from fedthorn.core.kits.kit import Kit

        own = Kit.open(kit, "client")
        folder = SiteFolder.open(out, own) if out else None
        if folder:
            stack.enter_context(folder.recording())
        connection = join.connect(own, address=address, key=key, proxy=proxy)
        data, scenario = _as_given(own, context.params)
        records = [out / LOG, out / receipts.FILE] if out else []
        budget = Budget(connection.fingerprint, epsilon, delta, state, raise_epsilon, records)
        stack.enter_context(budget.held(scenario))
        site = load_client(own, scenario, data=data, drill=attack is not None, budget=budget)
        _check_data(site.examples, data, strict=strict, ignore_checks=ignore_checks)

        def notify(line: str) -> None:
            say(line)
            if folder:
                folder.log(line)

        party = Party.of_site(site)
        _introduce(own.uplink.name, party.description, scenario.attack.name, notify)
        join.take_part(own, connection, party, SiteMail(notify, site, folder), wait=wait)
        if spent := site.training.claims():
            notify(f"this site has spent epsilon {spent['epsilon']:.4g} in all")
        if folder and not folder.has_model:
            raise RunError(f"the run is over, but its model is not in {out}; see the lines above")
    results.print("The run is over.")


def check(
    context: typer.Context,
    kit: KitFolder,
    data: OwnData = None,
    model: OwnModel = None,
    loss: OwnLoss = None,
    method: OwnMethod = None,
    attack: Drill = None,
    key: OwnKey = None,
    address: Uplink = None,
    data_dir: DataDir = None,
    device: Device = None,
    proxy: ViaProxy = None,
    epsilon: Epsilon = None,
    delta: Delta = None,
    state: StateFolder = None,
) -> None:
    """Test a site's data, model and connection before the run. No value leaves the site."""
    with service("stopped"):
        from fedthorn.client.deploy import join
        from fedthorn.client.deploy.budget import Budget
        from fedthorn.client.deploy.check import check_connection, check_data
        from fedthorn.client.deploy.load import Party, load_client
        from fedthorn.core.data.checks import log_findings, refuse_serious
        from fedthorn.core.kits.kit import Kit

        own = Kit.open(kit, "client")
        connection = join.connect(own, address=address, key=key, proxy=proxy)
        data, scenario = _as_given(own, context.params)
        budget = Budget(connection.fingerprint, epsilon, delta, state)
        budget.check(scenario)
        site = load_client(own, scenario, data=data, drill=False, budget=budget)
        party = Party.of_site(site)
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
    context: typer.Context,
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
    ignore_checks: IgnoreChecks = False,
    proxy: ViaProxy = None,
    state: StateFolder = None,
) -> None:
    """Be a FedTA assistant: join the server, and serve a group of devices."""
    with service("stopped"):
        from fedthorn.client.deploy import join
        from fedthorn.core.kits.kit import Kit

        own = Kit.open(kit, "assistant")
        connection = join.connect(own, address=address, key=key, proxy=proxy)
        data, scenario = _as_given(own, context.params)

        from fedthorn.client.deploy.budget import Budget
        from fedthorn.client.deploy.load import Party, load_assistant
        from fedthorn.client.deploy.mail import AssistantMail
        from fedthorn.server.deploy.devices import host_devices

        budget = Budget(connection.fingerprint, folder=state)
        middle = load_assistant(own, scenario, data=data, drill=attack is not None, budget=budget)
        _check_data(middle.private, data, strict=strict, ignore_checks=ignore_checks)
        student, timeout = middle.learners["student"], scenario.federation.join_timeout
        with host_devices(own, student, listen=listen, join_timeout=timeout, notify=say) as devices:
            party = Party.of_assistant(middle, devices)
            _introduce(own.uplink.name, party.description, scenario.attack.name, say)
            join.take_part(own, connection, party, AssistantMail(say, devices), wait=wait)
            devices.dismiss(scenario.federation.linger, scenario.federation.deadline)
    results.print("The run is over.")


def _check_data(
    examples: "Examples | None", origin: str | None, *, strict: bool, ignore_checks: bool
) -> None:
    from fedthorn.client.deploy.check import check_data
    from fedthorn.core.data.checks import log_findings, refuse_other_units, refuse_serious

    log_findings(findings := check_data(examples, origin))
    if strict:
        refuse_serious(findings)
    if not ignore_checks:
        refuse_other_units(findings)


def _introduce(name: str, description: str, attack: str, notify: Notify) -> None:
    notify(f"{name} is ready: {description}")
    if attack != "none":
        notify(f"this is a drill: it attacks with {attack}")


def _as_given(kit: "Kit", options: Mapping[str, Any]) -> tuple[str | None, "Scenario"]:
    """Where the site's data is, and the kit's scenario with the operator's options in it."""
    from fedthorn.client.deploy.kit_scenario import read_scenario
    from fedthorn.core.config.keys import anchored

    given = {key: options.get(name) for name, key in KEYS.items()}
    local = {key: str(one) if isinstance(one, Path) else one for key, one in given.items()}
    data = options["data"]
    return data and anchor(data, Path()), read_scenario(kit, anchored(local, Path()))
