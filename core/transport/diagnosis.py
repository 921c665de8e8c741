"""Finds out why a server cannot be reached. gRPC reports every such failure as UNAVAILABLE."""

import base64
import re
import socket
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime
from http.client import HTTPConnection, HTTPException

from cryptography import x509

from fedthorn.core.kits.address import Address
from fedthorn.core.kits.certificates import hosts_of, is_of_a_federation
from fedthorn.core.text import printable
from fedthorn.core.transport.proxy import Proxy

_PROBE_SECONDS = 5.0
# OpenSSL's X509_V_ERR_* codes.
_NOT_YET_VALID, _EXPIRED, _WRONG_NAME, _WRONG_IP = 9, 10, 62, 64
_PROXY_CURES = {
    "407": "it wants a login; give one as http://USER:PASSWORD@HOST:PORT",
    "401": "it does not accept this login",
    "403": "have it allow CONNECT to this host and port; many allow only port 443",
}


@dataclass
class Diagnosis(Exception):
    cause: str
    needs_operator: bool = False
    """False if it may only be that the server has not started."""


def diagnose(address: Address, ca_pem: bytes, proxy: Proxy | None = None) -> Diagnosis | None:
    """Tries a TLS handshake with the server. None if that works."""
    try:
        _handshake(address, proxy, ssl.create_default_context(cadata=ca_pem.decode()))
    except Diagnosis as of_the_proxy:
        return of_the_proxy
    except ssl.SSLCertVerificationError as error:
        # A certificate from the future may only mean that the clock is not set yet.
        lasting = error.verify_code != _NOT_YET_VALID
        return Diagnosis(_certificate_problem(error, address, ca_pem, proxy), lasting)
    except socket.gaierror:
        return Diagnosis(f"the name {address.host} does not resolve; check the address")
    except ConnectionRefusedError:
        return Diagnosis("nothing listens there; the server is not up, or the address is wrong")
    except TimeoutError:
        return Diagnosis("no answer; check the address, and any firewall on the way")
    except (ssl.SSLEOFError, ConnectionError):
        # Also what a forwarded port does while the server behind it is down.
        return Diagnosis("the connection is closed at once; the server may not be up")
    except ssl.SSLError:
        return Diagnosis("what answers there does not speak TLS; check the address", True)
    except OSError as error:
        return Diagnosis(f"{str(error.strerror).lower()}; check the address and the network")
    return None


def _handshake(address: Address, proxy: Proxy | None, context: ssl.SSLContext) -> bytes:
    context.set_alpn_protocols(["h2"])
    with (
        _connect(address, proxy) as plain,
        context.wrap_socket(plain, server_hostname=address.host) as secured,
    ):
        return secured.getpeercert(binary_form=True) or b""


def _connect(address: Address, proxy: Proxy | None) -> socket.socket:
    if proxy is None:
        return socket.create_connection((address.host, address.port), _PROBE_SECONDS)
    connection = HTTPConnection(proxy.address.host, proxy.address.port, _PROBE_SECONDS)
    token = base64.b64encode((proxy.login or "").encode()).decode()
    headers = {"Proxy-Authorization": f"Basic {token}"} if proxy.login else {}
    connection.set_tunnel(address.host, address.port, headers)
    try:
        connection.connect()
    except (OSError, HTTPException) as error:
        connection.close()
        raise _proxy_problem(proxy, error) from None
    tunnel: socket.socket = connection.sock
    return tunnel


def _proxy_problem(proxy: Proxy, error: Exception) -> Diagnosis:
    if isinstance(error, HTTPException) and not isinstance(error, ConnectionError):
        return Diagnosis(f"{proxy} is no HTTP proxy; check --proxy", needs_operator=True)
    if not (answer := re.search(r"failed: ((\d{3}).*)", str(error))):
        cause = str(getattr(error, "strerror", None) or error).lower()
        return Diagnosis(f"the proxy {proxy} cannot be reached: {printable(cause)}")
    cure = _PROXY_CURES.get(answer[2], "the server may not be up")
    text = f"the proxy {proxy} answers {printable(answer[1])}: {cure}"
    return Diagnosis(text, needs_operator=answer[2] in _PROXY_CURES)


def _certificate_problem(
    error: ssl.SSLCertVerificationError, address: Address, ca_pem: bytes, proxy: Proxy | None
) -> str:
    today = f"this machine's clock says {datetime.now(UTC):%Y-%m-%d}"
    shown = _shown_certificate(address, proxy)
    if shown is not None and not is_of_a_federation(shown):
        issuer = printable(shown.issuer.rfc4514_string())
        between = (
            f"the proxy {proxy}"
            if proxy
            else "another service has that port, or a proxy on the way"
        )
        return (
            f"its certificate is from {issuer}, which is no federation's CA: {between} "
            f"inspects TLS; have {address.host} exempted from that"
        )
    if error.verify_code in (_WRONG_NAME, _WRONG_IP):
        only = printable(f", only {', '.join(hosts)}") if (hosts := hosts_of(shown)) else ""
        return (
            f"its certificate does not cover {address.host}{only}; "
            "use a name that it covers, or have it renewed with this one"
        )
    if error.verify_code == _EXPIRED:
        if x509.load_pem_x509_certificate(ca_pem).not_valid_after_utc < datetime.now(UTC):
            return f"the federation's CA has expired ({today}); provision again, or set the clock"
        return f"its certificate has expired ({today}); have it renewed, or set the clock"
    if error.verify_code == _NOT_YET_VALID:
        return f"its certificate is not valid yet ({today}); set the clock"
    return "this kit is from another federation: its CA did not sign that server's certificate"


def _shown_certificate(address: Address, proxy: Proxy | None) -> x509.Certificate | None:
    """It is only looked at. Nothing is sent over this connection."""
    unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
    try:
        return x509.load_der_x509_certificate(_handshake(address, proxy, unchecked))
    except (OSError, Diagnosis, ValueError):
        return None
