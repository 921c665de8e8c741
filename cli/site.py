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

if TYPE_CHECKING:
    from fedthorn.core.config.scenario import Scenario
    from fedthorn.core.kits.kit import Kit

KEYS = {
    "model": "model.name",
    "assistant_model": "model.assistant",
    "loss": "train.loss",
    "method": "train.method.name",
    "rule": "strategy.assistant_rule.name",
    "attack": "attack.name",
    "data_dir": "data.dir",
    "sheet": "data.sheet",
    "day_first": "data.day_first",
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
HelperKey = Annotated[
    Path | None,
    typer.Option(metavar="FILE.pub", help="Join only with updates masked for this helper."),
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
Sheet = Annotated[
    str | None, typer.Option(metavar="NAME", help="This site's data.sheet, in a workbook.")
]
DayFirst = Annotated[
    bool | None,
    typer.Option("--day-first/--month-first", help="This site's data.day_first, for 03/04/2025."),
]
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
    helper_key: HelperKey = None,
    address: Uplink = None,
    data_dir: DataDir = None,
    sheet: Sheet = None,
    day_first: DayFirst = None,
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
    alone: Annotated[
        bool | None,
        typer.Option(
            "--alone/--no-alone",
            help="With held-out data: afterwards train a model alone, to compare with.",
            show_default="if it takes under five minutes",
        ),
    ] = None,
) -> None:
    """Join a federation, and train until its run is over. Needs no inbound port."""
    with service("stopped"), ExitStack() as stack:
        from fedthorn.client.deploy import join
        from fedthorn.client.deploy.budget import Budget
        from fedthorn.client.deploy.ending import Ending
        from fedthorn.client.deploy.load import load_client
        from fedthorn.client.deploy.party import SiteParty
        from fedthorn.client.deploy.site_folder import RECORDS, SiteFolder
        from fedthorn.client.deploy.watcher import PartyWatcher
        from fedthorn.core.kits.kit import Kit

        own = Kit.open(kit, "client")
        folder = SiteFolder.open(out, own) if out else None
        watcher = PartyWatcher("site", own.uplink)
        if folder:
            stack.enter_context(folder.recording())
            stack.enter_context(watcher.published(folder.path))
        connection = join.connect(own, address=address, key=key, proxy=proxy)
        data, scenario = _as_given(own, context.params)
        if scenario.has_personal_models and not folder:
            raise InputError(
                "this run leaves each site a model of its own, which only the site can keep; "
                "name a folder for it with --out"
            )
        keys = join.keys_for(own, scenario, connection, helper_key)
        records = [out / name for name in RECORDS] if out else []
        budget = Budget(connection.fingerprint, epsilon, delta, state, raise_epsilon, records)
        stack.enter_context(budget.held(scenario))
        site = load_client(own, scenario, data=data, drill=attack is not None, budget=budget)
        join.check_data(site.examples, data, strict=strict, ignore_checks=ignore_checks)
        party = SiteParty(site, folder, say, watcher, keys)
        ending = Ending(site, folder, party.notify, alone)
        if ending.take_up():
            results.print("This site has finished. If the run has gone on, start it again to join.")
            return
        party.take_part(own.uplink, connection, wait)
        if spent := site.training.claims():
            party.notify(f"this site has spent epsilon {spent['epsilon']:.4g} in all")
        if folder and not folder.has_model:
            raise RunError(f"the run is over, but its model is not in {out}; see the lines above")
        if party.final:
            ending.finish(party.final)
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
    helper_key: HelperKey = None,
    address: Uplink = None,
    data_dir: DataDir = None,
    sheet: Sheet = None,
    day_first: DayFirst = None,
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
        from fedthorn.client.deploy.load import load_client
        from fedthorn.client.deploy.party import SiteParty
        from fedthorn.client.deploy.watcher import PartyWatcher
        from fedthorn.core.data.checks import log_findings, refuse_serious
        from fedthorn.core.kits.kit import Kit

        own = Kit.open(kit, "client")
        connection = join.connect(own, address=address, key=key, proxy=proxy)
        data, scenario = _as_given(own, context.params)
        keys = join.keys_for(own, scenario, connection, helper_key)
        budget = Budget(connection.fingerprint, epsilon, delta, state)
        budget.check(scenario)
        site = load_client(own, scenario, data=data, drill=False, budget=budget)
        party = SiteParty(site, None, say, PartyWatcher("site", own.uplink), keys)
        results.print(f"The data loads and the model trains: {party.description}.")
        findings = join.check_data(site.examples, data, strict=False, ignore_checks=True)
        trouble = join.check_connection(connection, party.signature)
    if trouble is None:
        results.print(f"{connection.address} would admit {own.uplink.name}.")
    elif trouble.serious:
        raise InputError(trouble.text)
    else:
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
    out: Annotated[Path | None, typer.Option(help="A folder for `fedthorn status`.")] = None,
) -> None:
    """Be a FedTA assistant: join the server, and serve a group of devices."""
    with service("stopped"), ExitStack() as stack:
        from fedthorn.client.deploy import join
        from fedthorn.client.deploy.budget import Budget
        from fedthorn.client.deploy.load import load_assistant
        from fedthorn.client.deploy.party import AssistantParty
        from fedthorn.client.deploy.watcher import PartyWatcher, make_status_folder
        from fedthorn.core.kits.kit import Kit
        from fedthorn.server.deploy.devices import host_devices

        own = Kit.open(kit, "assistant")
        watcher = PartyWatcher("assistant", own.uplink)
        if out:
            make_status_folder(out)
            stack.enter_context(watcher.published(out))
        connection = join.connect(own, address=address, key=key, proxy=proxy)
        data, scenario = _as_given(own, context.params)
        budget = Budget(connection.fingerprint, folder=state)
        middle = load_assistant(own, scenario, data=data, drill=attack is not None, budget=budget)
        join.check_data(middle.private, data, strict=strict, ignore_checks=ignore_checks)
        student = middle.learners["student"]
        with host_devices(own, student, scenario.federation, listen=listen, notify=say) as devices:
            AssistantParty(middle, devices, say, watcher).take_part(own.uplink, connection, wait)
            devices.dismiss(scenario.federation.linger, scenario.federation.deadline)
    results.print("The run is over.")


def _as_given(kit: "Kit", options: Mapping[str, Any]) -> tuple[str | None, "Scenario"]:
    """Where the site's data is, and the kit's scenario with the operator's options in it."""
    from fedthorn.client.deploy.kit_scenario import read_scenario
    from fedthorn.core.config.keys import anchored

    given = {key: options.get(name) for name, key in KEYS.items()}
    local = {key: str(one) if isinstance(one, Path) else one for key, one in given.items()}
    data = options["data"]
    return data and anchor(data, Path()), read_scenario(kit, anchored(local, Path()))
