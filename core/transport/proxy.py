"""Reaching the server through an HTTP proxy's CONNECT."""

import base64
import os
import re
import socket
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from typing import Self
from urllib.parse import quote, unquote

from fedthorn.core.errors import InputError
from fedthorn.core.kits.address import Address
from fedthorn.core.text import printable

_CURES = {
    "407": "it wants a login; give one as http://USER:PASSWORD@HOST:PORT",
    "401": "it does not accept this login",
    "403": "have it allow CONNECT to this host and port; many allow only port 443",
}


class ProxyError(Exception):
    def __init__(self, text: str, *, lasting: bool = False) -> None:
        super().__init__(text)
        self.lasting = lasting


@dataclass(frozen=True)
class Proxy:
    address: Address
    login: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        """No message repeats the URL, which may hold a password."""
        # urlsplit reads only the address: it would cut a password at a # or a ?.
        login, _, address = url.strip().removeprefix("http://").removesuffix("/").rpartition("@")
        if "/" in login + address or "@" in unquote(login):  # gRPC cannot pass that on
            raise InputError("--proxy takes http://[USER:PASSWORD@]HOST:PORT, with no other @")
        return cls(Address.parse(address), unquote(login) or None)

    def __str__(self) -> str:
        return str(self.address)

    def channel_option(self) -> tuple[str, str]:
        # gRPC would otherwise let the environment's no_proxy overrule what the operator asked for.
        os.environ["no_grpc_proxy"] = ""  # noqa: SIM112
        login = f"{quote(self.login, safe=':')}@" if self.login else ""
        return "grpc.http_proxy", f"http://{login}{self.address}"

    def tunnel(self, to: Address, timeout: float) -> socket.socket:
        connection = HTTPConnection(self.address.host, self.address.port, timeout)
        token = base64.b64encode((self.login or "").encode()).decode()
        headers = {"Proxy-Authorization": f"Basic {token}"} if self.login else {}
        connection.set_tunnel(to.host, to.port, headers)
        try:
            connection.connect()
        except (OSError, HTTPException) as error:
            connection.close()
            raise self._explained(error) from None
        tunnel: socket.socket = connection.sock
        return tunnel

    def _explained(self, error: Exception) -> ProxyError:
        if isinstance(error, HTTPException) and not isinstance(error, ConnectionError):
            return ProxyError(f"{self} is no HTTP proxy; check --proxy", lasting=True)
        if not (answer := re.search(r"failed: ((\d{3}).*)", str(error))):
            cause = str(getattr(error, "strerror", None) or error).lower()
            return ProxyError(f"the proxy {self} cannot be reached: {printable(cause)}")
        cure = _CURES.get(answer[2], "the server may not be up")
        text = f"the proxy {self} answers {printable(answer[1])}: {cure}"
        return ProxyError(text, lasting=answer[2] in _CURES)
