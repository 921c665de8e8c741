"""Turning a client's reply into a share for the server and a seal for the helper."""

import secrets
from dataclasses import dataclass
from typing import Self

from flwr.app import ArrayRecord, ConfigRecord, Message

from fedthorn.client.site import codec_for, read_weights
from fedthorn.core.errors import InputError
from fedthorn.core.kits.keys import PrivateKey, PublicKey
from fedthorn.core.secure import ring, seals
from fedthorn.core.secure.messages import (
    SEAL,
    SECURE,
    SHARE,
    TICKET,
    field_in,
    packed,
    unfilled_share,
)
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.weights import Weights
from fedthorn.core.wire.messages import ARRAYS, METRICS, Orders, failure, records_in
from fedthorn.strategies.gate import BadReply, Gate


@dataclass
class Keys:
    own: PrivateKey
    helper: PublicKey
    run: str = ""
    """The one that the site has agreed to take part in."""


@dataclass(frozen=True)
class Sealer:
    """For the replies to one round's orders."""

    gate: Gate
    received: Weights
    terms: seals.Terms
    helper: PublicKey

    @classmethod
    def of(cls, message: Message, learner: Learner, helper: PublicKey, run: str = "") -> Self:
        """Made before any training, so that orders to send in the clear cost nothing."""
        codec, ticket = codec_for(learner, message, ARRAYS), field_in(message.content, TICKET)
        if not isinstance(ticket, str):
            raise InputError("the server asks for an update in the clear, which this kit forbids")
        if codec.packed:  # an update with few distinct values could be read off the sum
            raise InputError("the server asks for a packed update, which this kit forbids")
        number, digest = Orders.read(message).server_round, seals.content_sha256(message.content)
        terms = seals.Terms(run, ticket, number, digest, codec.layout.size, codec.buffer_size)
        return cls(Gate(codec), read_weights(message, ARRAYS, codec), terms, helper)

    def sealed(self, asked: Message, reply: Message, client: int, key: PrivateKey) -> Message:
        """Of the reply only its metrics stay. The server cannot check the rest, so we do."""
        if not (reply.has_content() and records_in(reply.content, ArrayRecord)):
            return reply
        try:
            upload, codec = self.gate.admit(reply.content, self.received), self.gate.codec
        except BadReply as error:
            return failure(asked, f"its update cannot be masked: {error.reason}")
        changes = codec.buffer_vector(upload.buffers) - codec.buffer_vector(self.received.buffers)
        seed = secrets.token_bytes(ring.SEED_BYTES)
        share, values = unfilled_share(len(upload.update) + len(changes))
        ring.masked(upload.update.numpy(), changes.numpy(), ring.Mask(seed), values)
        content = packed(None, {SHARE: share})
        content[METRICS] = reply.content[METRICS]
        seal = seals.sealed(seed, self.terms, client, key, self.helper)
        content[SECURE] = ConfigRecord({SEAL: seal})
        return Message(content, reply_to=asked)
