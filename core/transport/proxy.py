"""Reaching the server through an HTTP proxy's CONNECT."""

import os
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import quote, unquote

from fedthorn.core.errors import InputError
from fedthorn.core.kits.address import Address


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
