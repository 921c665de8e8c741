"""An assistant's own SuperLink, for its devices."""

from contextlib import AbstractContextManager

from fedthorn.core.config.federation import FederationSettings
from fedthorn.core.kits import kit as files
from fedthorn.core.kits.kit import Kit
from fedthorn.core.kits.roster import RosterFile
from fedthorn.core.log import Notify
from fedthorn.core.training.learner import Learner
from fedthorn.core.transport.grid import LinkGrid, Waiting
from fedthorn.core.transport.replies import reply_limit
from fedthorn.core.transport.superlink import host_superlink
from fedthorn.server.deploy.plan import listening


def host_devices(
    kit: Kit,
    student: Learner,
    federation: FederationSettings,
    *,
    listen: str | None,
    notify: Notify,
) -> AbstractContextManager[LinkGrid]:
    address, credentials = listening(kit, listen, notify)
    notify(f"listening on {address} as {kit.listener.address}")
    return host_superlink(
        listen=address,
        credentials=credentials,
        roster=RosterFile(kit.folder / files.ROSTER, notify),
        max_reply_bytes=reply_limit(student.layout.bytes),
        model=student.signature,
        # It has no quorum: with no device at all it still answers the server.
        waiting=Waiting(
            quorum=0,
            join_timeout=federation.join_timeout,
            join_grace=federation.join_grace,
            patience=0,
        ),
        notify=notify,
    )
