"""The audit log's format: a line of JSON for each entry, chained by hash and signed.

An entry's hash is the SHA-256 of its line, without the newline. Its signature comes last in the
line, and covers all that stands before it.
"""

import base64
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from fedthorn.core.errors import InputError
from fedthorn.core.files import read_file
from fedthorn.core.kits.keys import PrivateKey, PublicKey

FORMAT = 2
START, ROUND, STOPPED, CLOSE = "start", "round", "stopped", "close"
NO_ENTRY = "0" * 64
_PURPOSE = b"FedThorn audit log\n"
"""Signed with each entry, since the same key also signs TLS handshakes."""
_SIGNATURE = b', "signature": "'
_ECDSA = ec.ECDSA(hashes.SHA256())
_STAMP = "%Y%m%dT%H%M%SZ"


class BrokenRecord(Exception):
    """A log or a file is not what the server signed."""


@dataclass(frozen=True)
class Entry:
    facts: Mapping[str, Any]
    sha256: str

    @property
    def kind(self) -> str:
        return str(self.facts["event"])


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def line_sha256(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()


def run_id_of(first_entry: bytes) -> str:
    """When the audit log began, and its first hash. No resume changes those, and none is secret."""
    try:
        began = datetime.fromisoformat(json.loads(first_entry)["time"])
    except (ValueError, LookupError, TypeError):  # a damaged line is for `verify` to find
        began = datetime.fromtimestamp(0, UTC)
    return f"{began:{_STAMP}}-{line_sha256(first_entry)[:16]}"


def began_after(run_id: str, time: datetime) -> bool:
    return run_id.partition("-")[0] > f"{time.astimezone(UTC):{_STAMP}}"


def signed_line(
    facts: Mapping[str, object], previous: str, key: PrivateKey, purpose: bytes = _PURPOSE
) -> bytes:
    body = json.dumps({**facts, "previous": previous}, allow_nan=False).encode().removesuffix(b"}")
    return body + _SIGNATURE + base64.b64encode(key.sign(purpose + body, _ECDSA)) + b'"}'


def read_entries(file: Path, root: x509.Certificate) -> Iterator[Entry]:
    """Those of the server's log."""
    return read_chain(file, lambda facts: _certificate(facts, root).public_key(), "server")


def read_chain(
    file: Path,
    key_in: Callable[[Mapping[str, Any]], object],
    signer: str,
    purpose: bytes = _PURPOSE,
    newest_format: int = FORMAT,
    *,
    whole_lines_only: bool = False,
) -> Iterator[Entry]:
    """Each entry, once its place and its signature are checked. Each start brings a key."""
    *lines, rest = read_file(file).split(b"\n")
    previous, key = NO_ENTRY, None
    for number, line in enumerate([*lines, rest] if rest and not whole_lines_only else lines, 1):
        try:
            facts = json.loads(line)
            if facts["event"] == START:
                key = key_in(facts)
            if facts["previous"] != previous or key is None:
                raise BrokenRecord("does not follow the one before: one was dropped or moved")
            _check_signature(line, key, purpose)
        except BrokenRecord as error:
            raise BrokenRecord(f"entry {number} of {file} {error}") from None
        except Exception:  # changed bytes can make any of the parsers raise anything
            raise BrokenRecord(
                f"entry {number} of {file} is not what the {signer} signed"
            ) from None
        if facts.get("format", 0) > newest_format:
            raise InputError(f"{file} has format {facts['format']}, from a newer FedThorn; upgrade")
        yield Entry(facts, previous := line_sha256(line))


def _certificate(facts: Mapping[str, Any], root: x509.Certificate) -> x509.Certificate:
    """Each start of the server brings the one that it then had, so it may have been renewed."""
    certificate = x509.load_pem_x509_certificate(facts["certificate"].encode())
    try:
        certificate.verify_directly_issued_by(root)
    except (ValueError, InvalidSignature):
        raise BrokenRecord("has a certificate that this kit's CA did not issue") from None
    time = datetime.fromisoformat(facts["time"])
    if not certificate.not_valid_before_utc <= time <= certificate.not_valid_after_utc:
        raise BrokenRecord("has a certificate that was not valid then")
    return certificate


def _check_signature(line: bytes, key: object, purpose: bytes) -> None:
    body, _, signature = line.rpartition(_SIGNATURE)
    raw = base64.b64decode(signature.removesuffix(b'"}'))
    if not isinstance(key, PublicKey) or signature != base64.b64encode(raw) + b'"}':
        raise InvalidSignature
    key.verify(raw, purpose + body, _ECDSA)
