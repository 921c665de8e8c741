"""The second server. It holds a round's masks, and applies them only within its limits."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict

from fedthorn.core.kits.keys import PrivateKey, PublicKey
from fedthorn.core.secure import messages, ring, seals
from fedthorn.core.secure.limits import Limits
from fedthorn.core.secure.messages import Admit, Measure, Open, Sum, as_array, packed
from fedthorn.core.secure.record import Record
from fedthorn.core.wire.messages import ARRAYS, failure, records_in, upload_sha256, views_of


class Declined(Exception):
    code = messages.DECLINED_ERROR


class Spent(Declined):
    code = messages.SPENT_ERROR


@dataclass
class OpenRound:
    """Only ever in memory, so after a restart no seal of before opens."""

    run: str
    number: int
    ticket: str = field(default_factory=partial(secrets.token_hex, 32))
    terms: seals.Terms | None = None
    masks: dict[int, ring.Mask] = field(default_factory=dict)
    is_measured: bool = False


Answer = tuple[RecordDict, dict[str, object]]
"""The reply, and what the record says of it."""


@dataclass(eq=False)
class Helper:
    key: PrivateKey
    key_of: Callable[[int], PublicKey | None]
    """By its own list of members."""
    limits: Limits
    record: Record = field(default_factory=Record)
    dither_seed: Callable[[int], bytes] = lambda number: secrets.token_bytes(ring.SEED_BYTES)
    _round: OpenRound | None = None

    def answer(self, message: Message) -> Message:
        """Each answer is in the record before it leaves."""
        try:
            request = messages.body_in(message.content, messages.REQUEST)
        except ValueError:
            return self._declined(message, {}, Declined("the request is malformed"))
        asked = {"round": request.round, "ask": request.ask}
        try:
            content, facts = self._answer(request, message)
        except Declined as error:
            return self._declined(message, asked, error)
        reply = Message(content, reply_to=message)
        digest = partial(upload_sha256, reply)
        self.record.note(request.ask, {"round": request.round, **facts}, digest)
        return reply

    def _declined(self, message: Message, asked: Mapping[str, object], why: Declined) -> Message:
        self.record.note("declined", {**asked, "reason": str(why)})
        return failure(message, str(why), why.code)

    def _answer(self, request: messages.Request, message: Message) -> Answer:
        if isinstance(request, Open):
            return self._open(request)
        if self._round is None or self._round.number != request.round:
            raise Declined("the round is not open: it has had its sum, or the helper restarted")
        if isinstance(request, Admit):
            return self._admit(self._round, request)
        if not (self._round.terms and self._round.masks):
            raise Declined("no seal has been admitted")
        if isinstance(request, Measure):
            return self._measure(self._round, self._round.terms, request, message)
        return self._sum(self._round, self._round.terms, request)

    def _open(self, request: Open) -> Answer:
        if self.record.run is None:
            raise Declined("the server has not named its run")
        if self.record.is_spent(request.round):
            raise Spent("it has already been measured or summed")
        self._round = OpenRound(self.record.run, request.round)
        return packed(messages.Opened(ticket=self._round.ticket, limits=self.limits)), {}

    def _admit(self, current: OpenRound, request: Admit) -> Answer:
        if current.terms:
            raise Declined("the round's seals have already been admitted")
        about = request.model_dump(include={"content_sha256", "parameters", "buffers"})
        current.terms = terms = seals.Terms(current.run, current.ticket, current.number, **about)
        strangers, broken = [], []
        for client, seal in sorted(request.seals.items()):
            if (key := self.key_of(client)) is None:
                strangers.append(client)
                continue
            try:
                current.masks[client] = ring.Mask(seals.opened(seal, terms, client, key, self.key))
            except seals.BrokenSeal:
                broken.append(client)
        said = messages.Admitted(strangers=strangers, broken=broken)
        return packed(said), about | {"clients": list(current.masks)} | said.model_dump()

    def _measure(
        self, current: OpenRound, terms: seals.Terms, request: Measure, message: Message
    ) -> Answer:
        if current.is_measured:
            raise Declined("the round has already been measured")
        rows = _rows(request, message.content, terms.parameters)
        if len(rows) > (most := self.limits.most_numbers):
            raise Declined(f"{len(rows)} numbers of each update are more than its limit of {most}")
        current.is_measured = True
        result = as_array(rows.times(list(current.masks.values())))
        facts = {"clients": list(current.masks), "numbers": len(rows)}
        return packed(None, {messages.RESULT: result}), facts

    def _sum(self, current: OpenRound, terms: seals.Terms, request: Sum) -> Answer:
        weights = list(request.weights.values())
        if not request.weights.keys() <= current.masks.keys():
            raise Declined("a weight is for a client whose seal was not admitted")
        if objection := self.limits.objection(weights):
            raise Declined(objection)
        self._round = None
        masks = [current.masks[client] for client in request.weights]
        # Without it, weights such as 2^20 and 2^20 + 1 would leave one update in the low bits.
        dither, shift = ring.Mask(self.dither_seed(current.number)), 63 - max(weights).bit_length()
        array, result = messages.unfilled_share(
            terms.parameters + (terms.buffers if request.with_buffers else 0)
        )
        for columns, total in ring.weighted_sums(masks, weights, len(result)):
            result[columns] = total + (dither[columns] >> shift)
        return packed(None, {messages.RESULT: array}), {"weights": request.weights}


def _rows(request: Measure, content: RecordDict, length: int) -> ring.Rows:
    try:
        arrays = views_of(records_in(content, ArrayRecord)[ARRAYS])
        places = arrays.pop(messages.PLACES)
        directions = [arrays[str(number)] for number in range(len(arrays))]
    except Exception:  # NumPy's parser promises no particular error
        raise Declined("the request is malformed") from None
    if any(one.shape != (length,) or one.dtype != np.int8 for one in directions):
        raise Declined("a direction is not a row of eight-bit entries, one for each parameter")
    is_a_row = places.shape == (length,) and places.dtype == np.int16
    if not (is_a_row and places.min() >= 0 and places.max() < 2 * request.buckets):
        raise Declined("the sketch does not give each parameter one bucket")
    return ring.Rows(directions, places, request.buckets, request.check_seed)
