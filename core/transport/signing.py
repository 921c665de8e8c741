"""The headers by which a client's call says whose it is."""

import secrets
from datetime import datetime, timedelta

from flwr.common.constant import PUBLIC_KEY_HEADER, SIGNATURE_HEADER, TIMESTAMP_HEADER
from flwr.supercore.date import now
from flwr.supercore.primitives.asymmetric import public_key_to_bytes, sign_message

from fedthorn.core.kits.keys import PrivateKey
from fedthorn.core.transport import protocol

LIFE = timedelta(seconds=60)
"""Checking a signature is half of what an idle client costs the server, so each is used again."""


class Signer:
    """Not Flower's interceptor: with one, gRPC ends the process with a segmentation fault if a
    call starts just after another thread has closed the channel."""

    def __init__(self, key: PrivateKey) -> None:
        self._key, self.public_key = key, public_key_to_bytes(key.public_key())
        self._signed: tuple[datetime, bytes] | None = None
        self._headers = (
            (PUBLIC_KEY_HEADER, self.public_key),
            (protocol.VERSION_HEADER, protocol.own_version()),
            (protocol.INSTANCE_HEADER, secrets.token_hex(16)),
        )

    def headers(self, *more: tuple[str, str]) -> tuple[tuple[str, str | bytes], ...]:
        signed, time = self._signed, now()
        if signed is None or not timedelta(0) <= time - signed[0] < LIFE:
            signed = self._signed = time, sign_message(self._key, time.isoformat().encode("ascii"))
        stamp = (TIMESTAMP_HEADER, signed[0].isoformat()), (SIGNATURE_HEADER, signed[1])
        return *self._headers, *more, *stamp

    def sign_anew(self) -> None:
        self._signed = None
