"""Hosts a SuperLink in this process: Flower's Fleet API, on one port, and nothing else.

The `flower-superlink` program adds a Control API and starts apps from bundles. Neither is needed
here, so there is no second port to protect and no child process to outlive the server.
"""

import asyncio
import errno
import resource
import socket
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import grpc

from fedthorn.core.errors import InputError
from fedthorn.core.kits.address import Address
from fedthorn.core.kits.certificates import Credentials
from fedthorn.core.kits.roster import Roster
from fedthorn.core.log import Notify, Witness, unwitnessed
from fedthorn.core.scratch import IN_MEMORY, Scratch
from fedthorn.core.transport.admission import Admission
from fedthorn.core.transport.grid import LinkGrid, Waiting
from fedthorn.core.transport.parts import PART_BYTES
from fedthorn.core.transport.protocol import KEEPALIVE_OPTIONS, POLL_SECONDS
from fedthorn.core.transport.replies import ALLOWANCE_BYTES
from fedthorn.core.transport.service import FleetService
from fedthorn.core.transport.switchboard import Switchboard

SILENCE_SECONDS = POLL_SECONDS + 10
_REFRESH_SECONDS = 0.5
_FILES_PER_MEMBER, _SPARE_FILES = 3, 1024
_OPTIONS = [
    *KEEPALIVE_OPTIONS,
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    # By default a second server would share the port silently, and get half the clients.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", 2 * (PART_BYTES + ALLOWANCE_BYTES)),
    # Left to size its own window, gRPC would hold a second copy of most of each upload.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 * PART_BYTES),
]


@contextmanager
def host_superlink(
    *,
    listen: Address,
    credentials: Credentials,
    roster: Callable[[], Roster],
    max_reply_bytes: int,
    waiting: Waiting,
    notify: Notify,
    model: str = "",
    silence: float = SILENCE_SECONDS,
    witness: Witness = unwitnessed,
    scratch: Scratch = IN_MEMORY,
) -> Iterator[LinkGrid]:
    """Serves the roster's members over TLS, and yields a Grid whose node ids are their ids.

    Its `dismiss` tells the members that the run is over. If the block ends without that, they
    wait for the server to come back.
    A member must name the same `model` to join. It counts as lost after `silence` seconds
    without a call.
    """
    switchboard = Switchboard(roster, notify, silence, witness)
    _allow_open_files(_FILES_PER_MEMBER * len(switchboard.sessions()) + _SPARE_FILES)
    service = FleetService(switchboard, model, max_reply_bytes, scratch)
    require_free(listen)
    server = _in_loop(_started(Admission(switchboard, service), listen, credentials))
    stopping = threading.Event()
    watcher = threading.Thread(target=_keep_fresh, args=(switchboard, stopping), daemon=True)
    watcher.start()
    try:
        yield LinkGrid(switchboard, waiting)
    finally:
        stopping.set()
        # The grace lets the last goodbye reach the wire.
        _in_loop(server.stop(grace=1.0 if switchboard.run_over else None))
        watcher.join()


def all_interfaces(port: int) -> Address:
    return Address("::" if socket.has_dualstack_ipv6() else "0.0.0.0", port)


def require_free(listen: Address, option: str = "--listen") -> None:
    """gRPC does not say why it cannot bind, and is content with half of a dual-stack port."""
    try:
        family = socket.getaddrinfo(listen.host, listen.port, type=socket.SOCK_STREAM)[0][0]
        dual = listen.host == "::" and socket.has_dualstack_ipv6()
        socket.create_server((listen.host, listen.port), family=family, dualstack_ipv6=dual).close()
    except OSError as error:
        causes = {
            errno.EADDRINUSE: f"port {listen.port} is in use; stop what uses it, or set {option}",
            errno.EADDRNOTAVAIL: "this machine does not have that address",
            errno.EACCES: "ports below 1024 need privileges",
        }
        cause = causes.get(error.errno or 0, error.strerror)
        raise InputError(f"cannot listen on {listen}: {cause}") from None


async def _started(admission: Admission, listen: Address, credentials: Credentials) -> Any:
    server = grpc.aio.server(handlers=[admission], options=_OPTIONS)
    tls = grpc.ssl_server_credentials([(credentials.key_pem, credentials.certificate_pem)])
    try:
        server.add_secure_port(str(listen), tls)
    except RuntimeError:
        raise InputError(f"cannot listen on {listen}: port {listen.port} is in use") from None
    await server.start()
    return server


def _in_loop(work: Coroutine[Any, Any, Any]) -> Any:
    return asyncio.run_coroutine_threadsafe(work, _event_loop()).result()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since gRPC's asynchronous half does not take well to several."""
    loop = asyncio.new_event_loop()
    # Or gRPC closes its poller when a server's last call ends, and may then still read from it.
    loop.call_soon(grpc.aio.init_grpc_aio)
    threading.Thread(target=loop.run_forever, name="superlink", daemon=True).start()
    return loop


def _allow_open_files(count: int) -> None:
    """The usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(count, hard)), hard))


def _keep_fresh(switchboard: Switchboard, stopping: threading.Event) -> None:
    while not stopping.wait(_REFRESH_SECONDS):
        switchboard.refresh()
