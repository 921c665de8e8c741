"""Joining a federation with a kit, and taking part until its run is over."""

import time
from pathlib import Path

from flwr.app import Context, Message, MessageType

from fedthorn.client.attacks import Silence
from fedthorn.client.deploy.load import Party
from fedthorn.client.deploy.mail import Mail
from fedthorn.core.errors import InputError
from fedthorn.core.kits import kit as files
from fedthorn.core.kits.address import Address
from fedthorn.core.kits.keys import read_private_key
from fedthorn.core.kits.kit import Kit
from fedthorn.core.text import printable
from fedthorn.core.transport.connection import FleetConnection
from fedthorn.core.transport.node import Node
from fedthorn.core.transport.proxy import Proxy
from fedthorn.core.wire.messages import answer

_PROGRESS_SECONDS = 10.0


def connect(
    kit: Kit, *, address: str | None = None, key: Path | None = None, proxy: str | None = None
) -> FleetConnection:
    """Checks the kit's credentials. Nothing is sent before the first call."""
    if key is None and not (kit.folder / files.NODE_KEY).exists():
        raise InputError(
            f"{kit.folder} has no {files.NODE_KEY}; name the key that this site made with --key"
        )
    return FleetConnection(
        Address.parse(address or kit.uplink.address),
        kit.ca_pem(),
        read_private_key(key or kit.folder / files.NODE_KEY),
        Proxy.parse(proxy) if proxy else None,
    )


def take_part(
    kit: Kit, connection: FleetConnection, party: Party, mail: Mail, *, wait: float
) -> None:
    """Returns when the run is over."""
    # An assistant is also sent its rule's memory, which can hold three students.
    connection.max_message_bytes += 4 * party.model_bytes
    told_at, notify = -_PROGRESS_SECONDS, mail.notify

    def answer_and_tell(message: Message, context: Context) -> Message | None:
        nonlocal told_at
        if message.metadata.message_type == MessageType.QUERY:
            mail.receive(message)
            return answer(message, None, {})
        mail.working(int(message.metadata.group_id))
        started = time.monotonic()
        try:
            reply = party.app(message, context)
        except Silence:
            return None
        mail.sending(reply, int(message.metadata.group_id))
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
        on_run=mail.enter_run,
        wait=wait,
        notify=notify,
    ).serve()
