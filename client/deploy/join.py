"""One deployed client, from its kit and its operator's flags to the end of the run."""

import time
from dataclasses import dataclass
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedthorn.client.attacks import Silence
from fedthorn.client.deploy.connection import FleetConnection
from fedthorn.client.deploy.node import Handler, Node
from fedthorn.core import kit as files
from fedthorn.core.address import Address
from fedthorn.core.errors import InputError
from fedthorn.core.fleet import Notify
from fedthorn.core.keys import read_private_key
from fedthorn.core.kit import Kit
from fedthorn.core.scenario import Scenario
from fedthorn.core.text import printable

_PROGRESS_SECONDS = 10.0


@dataclass(frozen=True)
class Party:
    """A client or an assistant that is ready to join."""

    app: Handler
    signature: str
    """Of its models, which the server compares with its own."""
    description: str


def connect(kit: Kit, *, address: str | None = None, key: Path | None = None) -> FleetConnection:
    """Checks the kit's credentials. Nothing is sent before the first call."""
    if key is None and not (kit.folder / files.NODE_KEY).exists():
        raise InputError(
            f"{kit.folder} has no {files.NODE_KEY}; name the key that this site made with --key"
        )
    return FleetConnection(
        Address.parse(address or kit.uplink.address),
        kit.ca_pem(),
        read_private_key(key or kit.folder / files.NODE_KEY),
    )


def load_client(kit: Kit, scenario: Scenario, *, data: str | None, drill: bool) -> Party:
    """Loads and checks the site's data and model. With `drill`, it attacks in every round."""
    if data is None and scenario.data.name and kit.uplink.id >= scenario.federation.clients:
        raise InputError(
            f"{kit.uplink.name} was added later, so {scenario.data.name} has no shard for it; "
            "name its own data with --data"
        )
    # These import torch, which would make every mistake above seconds slower to hear of.
    from fedthorn.client.app import make_client_app
    from fedthorn.client.own import own_site

    site = own_site(scenario, kit.schema(), kit.uplink.id, data=data, drill=drill)
    origin = data or f"its shard of {scenario.data.name}"
    return Party(
        unless_silent(make_client_app(lambda _: site)),
        site.learner.signature,
        f"{len(site.examples):,} examples from {origin}, model {scenario.model.name}, "
        f"device {site.learner.device}",
    )


def unless_silent(app: ClientApp) -> Handler:
    def answer(message: Message, context: Context) -> Message | None:
        try:
            return app(message, context)
        except Silence:
            return None

    return answer


def take_part(
    kit: Kit, connection: FleetConnection, party: Party, *, wait: float, notify: Notify
) -> None:
    """Returns when the run is over."""
    told_at = -_PROGRESS_SECONDS

    def answer_and_tell(message: Message, context: Context) -> Message | None:
        nonlocal told_at
        started = time.monotonic()
        reply = party.app(message, context)
        if (now := time.monotonic()) - told_at >= _PROGRESS_SECONDS:
            told_at = now
            server_round, task = message.metadata.group_id, message.metadata.message_type
            notify(printable(f"round {server_round}: {task} took {now - started:.1f} s"))
        return reply

    Node(
        connection,
        answer_and_tell,
        client_id=kit.uplink.id,
        model=party.signature,
        wait=wait,
        notify=notify,
    ).serve()
