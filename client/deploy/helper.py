"""The helper of secure aggregation as a deployed party."""

from pathlib import Path

from flwr.app import Context, Message
from platformdirs import user_state_path

from fedthorn.client.deploy.watcher import PartyWatcher
from fedthorn.core.audit import chain
from fedthorn.core.errors import InputError
from fedthorn.core.files import read_json
from fedthorn.core.kits import kit as files
from fedthorn.core.kits.keys import PrivateKey, PublicKey, fingerprint, parse_public_key
from fedthorn.core.kits.kit import Kit
from fedthorn.core.kits.roster import HELPER, RosterFile
from fedthorn.core.log import Notify
from fedthorn.core.secure.helper import Helper
from fedthorn.core.secure.limits import HelperTerms, Limits
from fedthorn.core.secure.record import SignedRecord
from fedthorn.core.transport.connection import FleetConnection
from fedthorn.core.transport.node import Node

MOST_DIRECTIONS = 128
"""Of a request whose size the helper accepts, at a byte for each parameter."""


def serve_as_helper(
    kit: Kit,
    key: PrivateKey,
    connection: FleetConnection,
    *,
    stricter: dict[str, float],
    out: Path | None,
    wait: float,
    notify: Notify,
) -> None:
    """Returns when the run is over. `stricter` holds the operator's own limits."""
    if key.public_key() != kit.helper_key():
        raise InputError(f"--key is not the key whose public half is in {kit.folder}")
    terms = read_json(kit.folder / files.HELPER_TERMS, HelperTerms)
    limits = terms.limits.strictest(Limits.parse(terms.limits.model_dump() | stricter))
    roster = RosterFile(kit.folder / files.ROSTER, notify)

    def key_of(client: int) -> PublicKey | None:
        known = next((one.key for one in roster().clients if one.id == client), None)
        return parse_public_key(known) if known else None

    folder = out or user_state_path("fedthorn") / f"helper-{kit.manifest.federation}"
    watcher, facts = PartyWatcher("helper", kit.uplink), {"limits": limits.model_dump()}
    with SignedRecord.held(folder, key, facts) as record, watcher.published(folder):
        helper, declined = Helper(key, key_of, limits, record), set()

        def answer(message: Message, context: Context) -> Message:
            reply = helper.answer(message)
            if reply.has_error() and (reason := reply.error.reason) not in declined:
                declined.add(reason)
                notify(f"declined a request: {reason}")
            return reply

        notify(f"the helper is ready, with the key {fingerprint(key.public_key())}")
        notify(f"it allows {limits}")
        notify(f"its record is in {folder}")
        connection.max_message_bytes += MOST_DIRECTIONS * terms.parameters
        watcher.node = Node(connection, answer, HELPER, wait, notify, on_run=record.enter_run)
        watcher.node.serve()
        record.note(chain.CLOSE, {})
