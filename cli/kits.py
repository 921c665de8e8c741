"""`fedthorn provision`, `fedthorn keygen` and `fedthorn kits`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from fedthorn.api.console import messages, results
from fedthorn.cli.simulate import Overrides
from fedthorn.core.errors import InputError
from fedthorn.core.kits.address import Address
from fedthorn.core.resolver import load_scenario
from fedthorn.simulation.presets import find_scenario

if TYPE_CHECKING:
    from fedthorn.core.kits.keys import PublicKey
    from fedthorn.core.kits.roster import Member
    from fedthorn.server.deploy.authority import Authority

app = typer.Typer(no_args_is_help=True, help="List, add, revoke and rekey clients, or renew TLS.")

Kits = Annotated[Path, typer.Argument(metavar="KITS", help="The folder that provision wrote.")]
KitsOrServer = Annotated[
    Path, typer.Argument(metavar="KITS", help="The folder of all kits, or the server's kit.")
]
Client = Annotated[str, typer.Argument(help="The client's name or id.")]
SiteKey = Annotated[
    Path | None, typer.Option("--public-key", help="The .pub file of a key that the site made.")
]
OtherHosts = Annotated[
    list[str] | None,
    typer.Option("--also", metavar="HOST", help="A further name or address of the server."),
]
Days = Annotated[int, typer.Option(min=1, max=3650, help="How long the certificate is valid.")]

_MOST_LISTED = 12


def provision(
    scenario: Annotated[str, typer.Argument(help="A TOML file or a preset.")],
    address: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where the clients reach the server.")
    ],
    out: Annotated[Path, typer.Option(help="A new folder for the kits.")],
    overrides: Overrides = None,
    names: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="The clients' names, in the order of ids.")
    ] = None,
    public_keys: Annotated[
        list[str] | None,
        typer.Option("--public-key", metavar="NAME=FILE", help="A key that a site made."),
    ] = None,
    helper_key: Annotated[
        Path | None, typer.Option(metavar="FILE.pub", help="With [secure], the helper's key.")
    ] = None,
    other_hosts: OtherHosts = None,
    assistant_addresses: Annotated[
        list[str] | None,
        typer.Option(
            "--assistant-address",
            metavar="HOST:PORT",
            help="Where its devices reach a FedTA assistant. Once for each, in order.",
            show_default="the server's host, on the following ports",
        ),
    ] = None,
    days: Days = 365,
    repeatable: Annotated[
        bool,
        typer.Option(
            "--repeatable", help="Draw no secret seed, so that the run equals its simulation."
        ),
    ] = False,
) -> None:
    """Make a private CA, keys, and one kit folder for each party."""
    plan = load_scenario(find_scenario(scenario), overrides or [], simulated=False)
    server_address, site_keys = Address.parse(address), _site_keys(public_keys or [])

    from fedthorn.server.deploy import provision as kits

    authority = kits.provision(
        plan,
        server_address,
        out,
        names=[name.strip() for name in names.split(",")] if names else (),
        site_keys=site_keys,
        helper_key=_read_key(helper_key),
        other_hosts=other_hosts or (),
        assistant_addresses=[Address.parse(one) for one in assistant_addresses or []],
        days=days,
        repeatable=repeatable,
    )
    table = Table.grid(padding=(0, 2))
    table.add_row(str(authority.own.folder), "keep it offline: it holds the CA's key")
    table.add_row(str(authority.server.folder), f"for the server at {server_address}")
    if helper_key:
        table.add_row(str(out / "helper"), "for the helper, which another organisation runs")
    delegates, members = authority.delegates(), []
    for host in delegates or [authority]:
        if delegates:
            table.add_row(
                str(host.server.folder), f"for the assistant at {host.server.listener.address}"
            )
        via = f", under {host.server.folder.name}" if delegates else ""
        members += [(m.id, host.kit_folder(m), f"for {m.name}{via}") for m in host.roster().clients]
    for _, folder, purpose in sorted(members)[:_MOST_LISTED]:
        table.add_row(str(folder), purpose)
    if len(members) > _MOST_LISTED:
        table.add_row("...", f"and {len(members) - _MOST_LISTED} more clients")
    results.print(table, soft_wrap=False)
    messages.print(
        "Copy each kit to its machine over a private channel. There, run\n"
        "  fedthorn server KIT --out DIR\n"
        + "  fedthorn assistant KIT\n" * bool(delegates)
        + "  fedthorn helper KIT --key FILE\n" * bool(helper_key)
        + "  fedthorn client KIT"
    )


def keygen(path: Annotated[Path, typer.Argument(help="Where to put the private key.")]) -> None:
    """Make a site's own key, so that only its public half is handed in."""
    from fedthorn.core.kits.keys import fingerprint, write_key_pair

    results.print(fingerprint(write_key_pair(path)))
    messages.print(f"Hand in {path}.pub. Keep {path}, and join with --key {path}.")


@app.command("list")
def list_clients(kits: KitsOrServer) -> None:
    """Show the clients, their keys, and the server's certificate."""
    from fedthorn.core.kits.roster import HELPER
    from fedthorn.server.deploy.authority import open_hosts, read_credentials

    for host in (hosts := open_hosts(kits)):
        if len(hosts) > 1:
            results.print(f"Under {host.folder.name}:")
        members = host.roster().members
        width = max((len(member.name) for member in members), default=0)
        for member in members:
            key = member.fingerprint or "revoked"
            results.print(
                f"{'' if member.id == HELPER else member.id:>3}  {member.name:<{width}}  {key}"
            )
        results.print(f"The certificate {read_credentials(host).describe()}.")


@app.command()
def add(
    kits: Kits,
    name: Annotated[str, typer.Argument(help="The new client's name.")],
    public_key: SiteKey = None,
) -> None:
    """Make a kit for one more client."""
    from fedthorn.server.deploy.authority import Authority

    _tell_of_new_kit(*Authority.open(kits).add_client(name, _read_key(public_key)))


@app.command()
def rekey(kits: Kits, client: Client, public_key: SiteKey = None) -> None:
    """Give a client a new key under its old id, and revoke the key that it had."""
    from fedthorn.server.deploy.authority import Authority

    authority = Authority.open(kits).over(client)
    _tell_of_new_kit(authority, authority.rekey(client, _read_key(public_key)))


@app.command()
def revoke(kits: KitsOrServer, client: Client) -> None:
    """Shut a client out, also of a run that is under way."""
    from fedthorn.server.deploy import authority

    server = authority.host_of(authority.open_hosts(kits), client)
    results.print(f"The key of {authority.revoke(server, client).name} is revoked.")
    _remind_to_copy(server.folder)


@app.command()
def renew(kits: Kits, other_hosts: OtherHosts = None, days: Days = 365) -> None:
    """Give the server a new certificate. The clients' kits stay valid."""
    from fedthorn.server.deploy.authority import Authority

    authority = Authority.open(kits)
    results.print(f"The new certificate {authority.renew(other_hosts or (), days).describe()}.")
    messages.print(
        f"Copy server.pem and server.key from {authority.server.folder} to the server's kit, "
        "and restart the server with --resume."
    )
    for delegate in authority.delegates():
        delegate.renew((), days)
        messages.print(f"The same goes for {delegate.server.folder}.")


def _site_keys(pairs: list[str]) -> dict[str, PublicKey]:
    from fedthorn.core.kits.keys import read_public_key

    keys = {}
    for pair in pairs:
        name, _, file = pair.partition("=")
        if not (name and file):
            raise InputError(f"--public-key takes NAME=FILE, such as north=north.pub, not {pair!r}")
        if name in keys:
            raise InputError(f"--public-key is given twice for {name}")
        keys[name] = read_public_key(Path(file).expanduser())
    return keys


def _read_key(path: Path | None) -> PublicKey | None:
    from fedthorn.core.kits.keys import read_public_key

    return read_public_key(path) if path else None


def _tell_of_new_kit(authority: Authority, member: Member) -> None:
    from fedthorn.core.kits.roster import HELPER

    results.print(f"{authority.kit_folder(member)} is the kit of {member.name}.")
    _remind_to_copy(authority.server.folder)
    if member.id == HELPER:
        messages.print("Copy its helper.pub into every site's kit, and restart the sites.")


def _remind_to_copy(server: Path) -> None:
    messages.print(
        f"If its host has its own copy of {server}, copy members.json there. It needs no restart."
    )
    if (server / "helper.pub").exists():
        messages.print("The helper has its own members.json: ask its operator to take this one.")
