"""An assistant's own SuperLink, for its devices."""

from contextlib import AbstractContextManager

from fedthorn.core import kit as files
from fedthorn.core.fleet import Notify
from fedthorn.core.kit import Kit
from fedthorn.core.learner import Learner
from fedthorn.server.deploy.grid import LinkGrid, Waiting
from fedthorn.server.deploy.plan import listening
from fedthorn.server.deploy.replies import reply_limit
from fedthorn.server.deploy.roster import RosterFile
from fedthorn.server.deploy.superlink import host_superlink


def host_devices(
    kit: Kit, student: Learner, *, listen: str | None, join_timeout: float, notify: Notify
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
        waiting=Waiting(quorum=0, join_timeout=join_timeout, patience=0),
        notify=notify,
    )
