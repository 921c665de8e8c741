"""HOST:PORT, as operators write it."""

import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from fedthorn.core.errors import InputError

_LABEL = r"(?!-)[a-z0-9_-]{1,63}(?<!-)"
_DNS_NAME = re.compile(rf"(?=.{{1,253}}$)(?![0-9.]+$){_LABEL}(\.{_LABEL})*")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        try:
            url = urlsplit(f"//{text.strip()}")
            host, port = url.hostname, url.port
        except ValueError:
            host = port = None
        if host and port and url.netloc == text.strip() and url.username is None:
            return cls(parse_host(host), port)
        raise InputError(
            f"'{text}' is not an address; write HOST:PORT with a port from 1 to 65535, "
            "such as fl.example.org:9092, 10.0.0.5:9092 or [fd00::5]:9092"
        )

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_host(text: str) -> str:
    """The canonical spelling of a DNS name or an IP address."""
    if ip := as_ip(text):
        return str(ip)
    name = text.lower().removesuffix(".")
    if not _DNS_NAME.fullmatch(name):
        raise InputError(f"'{text}' is neither a host name nor an IP address")
    return name


def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
