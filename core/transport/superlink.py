"""Hosts a SuperLink in this process: Flower's Fleet API, on one port, and nothing else.

The `flower-superlink` program adds a Control API and starts apps from bundles. Neither is needed
here, so there is no second port to protect and no child process to outlive the server.
"""

import errno
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from fedthorn.core.errors import InputError
from fedthorn.core.kits.address import Address
from fedthorn.core.kits.certificates import Credentials
from fedthorn.core.kits.roster import Roster
from fedthorn.core.log import Notify, Witness, unwitnessed
from fedthorn.core.transport.admission import MAX_CALLS_PER_MEMBER, Admission
from fedthorn.core.transport.grid import LinkGrid, Waiting
from fedthorn.core.transport.protocol import KEEPALIVE_OPTIONS, MAX_MESSAGE_BYTES
from fedthorn.core.transport.service import FleetService
from fedthorn.core.transport.switchboard import Switchboard

SILENCE_SECONDS = 20.0
_REFRESH_SECONDS = 0.5
_FAREWELL_SECONDS = 5.0
_SPARE_THREADS = 512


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
    farewell: float = _FAREWELL_SECONDS,
    witness: Witness = unwitnessed,
) -> Iterator[LinkGrid]:
    """Serves the roster's members over TLS, and yields a Grid whose node ids are their ids.

    If the block ends normally, the members are told that the run is over, for up to `farewell`
    seconds. If it ends with an exception they are not, and wait for the server to come back.
    A member must name the same `model` to join. It counts as lost after `silence` seconds
    without a call.
    """
    switchboard = Switchboard(roster, notify, silence, witness)
    # Threads start on demand. Each waiting member holds one.
    threads = MAX_CALLS_PER_MEMBER * len(switchboard.sessions()) + _SPARE_THREADS
    workers = ThreadPoolExecutor(threads, thread_name_prefix="protocol")
    server = grpc.server(
        workers,
        maximum_concurrent_rpcs=threads,
        handlers=[
            Admission(switchboard, FleetService(switchboard, max_reply_bytes, model), notify)
        ],
        options=[
            *KEEPALIVE_OPTIONS,
            ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
            ("grpc.keepalive_permit_without_calls", 1),
            # By default a second server would share the port silently, and get half the clients.
            ("grpc.so_reuseport", 0),
            ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
            # Above the limit, so that a reply in a wider type is refused with its size.
            ("grpc.max_receive_message_length", min(2 * max_reply_bytes, MAX_MESSAGE_BYTES)),
        ],
    )
    _bind(server, listen, credentials)
    stopping = threading.Event()
    watcher = threading.Thread(target=_keep_fresh, args=(switchboard, stopping), daemon=True)
    server.start()
    watcher.start()
    try:
        yield LinkGrid(switchboard, waiting, notify)
        if not switchboard.run_over:
            switchboard.dismiss_all(farewell, 0)
    finally:
        stopping.set()
        # The grace lets the last goodbye reach the wire.
        stopped = server.stop(grace=1.0 if switchboard.run_over else None)
        switchboard.release_callers()
        stopped.wait()
        watcher.join()
        workers.shutdown()


def all_interfaces(port: int) -> Address:
    return Address("::" if socket.has_dualstack_ipv6() else "0.0.0.0", port)


def require_free(listen: Address) -> None:
    """gRPC does not say why it cannot bind, and is content with half of a dual-stack port."""
    try:
        family = socket.getaddrinfo(listen.host, listen.port, type=socket.SOCK_STREAM)[0][0]
        dual = listen.host == "::" and socket.has_dualstack_ipv6()
        socket.create_server((listen.host, listen.port), family=family, dualstack_ipv6=dual).close()
    except OSError as error:
        causes = {
            errno.EADDRINUSE: f"port {listen.port} is in use; stop what uses it, or set --listen",
            errno.EADDRNOTAVAIL: "this machine does not have that address",
            errno.EACCES: "ports below 1024 need privileges",
        }
        cause = causes.get(error.errno or 0, error.strerror)
        raise InputError(f"cannot listen on {listen}: {cause}") from None


def _bind(server: grpc.Server, listen: Address, credentials: Credentials) -> None:
    require_free(listen)
    tls = grpc.ssl_server_credentials([(credentials.key_pem, credentials.certificate_pem)])
    try:
        server.add_secure_port(str(listen), tls)
    except RuntimeError:
        raise InputError(f"cannot listen on {listen}: port {listen.port} is in use") from None


def _keep_fresh(switchboard: Switchboard, stopping: threading.Event) -> None:
    while not stopping.wait(_REFRESH_SECONDS):
        switchboard.refresh()
