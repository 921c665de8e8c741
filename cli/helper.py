"""`fedthorn helper`."""

from pathlib import Path
from typing import Annotated

import typer

from fedthorn.api.console import results
from fedthorn.cli.service import KitFolder, say, service
from fedthorn.cli.site import Uplink, ViaProxy, Wait


def helper(
    kit: KitFolder,
    key: Annotated[Path, typer.Option(help="The key that the helper's operator made.")],
    out: Annotated[
        Path | None,
        typer.Option(
            help="A folder that lasts, for the record of what it was asked.",
            show_default="~/.local/state/fedthorn/helper-FEDERATION",
        ),
    ] = None,
    largest_share: Annotated[
        float | None, typer.Option(help="The most that one client may weigh, if that is stricter.")
    ] = None,
    min_clients: Annotated[
        int | None, typer.Option(help="The fewest clients in a sum, if that is stricter.")
    ] = None,
    most_numbers: Annotated[
        int | None, typer.Option(help="The most numbers to give of an update, if that is stricter.")
    ] = None,
    address: Uplink = None,
    proxy: ViaProxy = None,
    wait: Wait = 3600,
) -> None:
    """Be the second party of secure aggregation. Needs no inbound port, and no data."""
    with service("stopped"):
        from fedthorn.client.deploy import join
        from fedthorn.client.deploy.helper import serve_as_helper
        from fedthorn.core.kits.keys import read_private_key
        from fedthorn.core.kits.kit import Kit

        own = Kit.open(kit, "helper")
        connection = join.connect(own, address=address, key=key, proxy=proxy)
        limits = {"largest_share": largest_share, "min_clients": min_clients}
        limits |= {"most_numbers": most_numbers}
        stricter = {name: value for name, value in limits.items() if value is not None}
        serve_as_helper(
            own,
            read_private_key(key),
            connection,
            stricter=stricter,
            out=out,
            wait=wait,
            notify=say,
        )
    results.print("The run is over.")
