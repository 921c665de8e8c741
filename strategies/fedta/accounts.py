"""The assistants' accounts of their devices, checked and merged into the round's report."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace

from torch import Tensor

from fedthorn.strategies.exchange import Exchange
from fedthorn.strategies.fedta.protocol import Debriefing
from fedthorn.strategies.gate import Inbox, Refusal
from fedthorn.strategies.judge import Outcome
from fedthorn.strategies.planned import RoundReport


@dataclass
class Accounts:
    assistant_of: Callable[[int], int]
    memories: dict[int, Tensor] = field(default_factory=dict)
    """Of each assistant's rule."""
    _given: dict[int, Debriefing] = field(default_factory=dict)

    def collect(self, inbox: Inbox) -> Inbox:
        """The replies whose notes are in order."""
        sound, self._given = Inbox(refused=dict(inbox.refused)), {}
        for assistant, content in inbox.contents.items():
            try:
                account, memory = Debriefing.read(content)
                devices = [device.id for device in account.devices]
                if len(set(devices)) < len(devices) or {*map(self.assistant_of, devices)} - {
                    assistant
                }:
                    raise Refusal("it speaks of devices that are not its own")
            except Refusal as refusal:
                sound.refused[assistant] = str(refusal)
                continue
            sound.contents[assistant] = content
            self._given[assistant] = account
            self.memories.pop(assistant, None)
            if memory is not None:
                self.memories[assistant] = memory
        return sound

    def settle(
        self,
        assistants: Sequence[Outcome],
        own_models: Sequence[Outcome],
        exchange: Exchange,
        note: str | None,
    ) -> RoundReport:
        """A device's weight is its share at its assistant times that assistant's at the server."""
        devices = [
            replace(Outcome(**dict(device)), weight=device.weight * assistant.weight)
            for assistant in assistants
            if assistant.id in self._given
            for device in self._given[assistant.id].devices
        ]
        notes = {assistant: account.note for assistant, account in self._given.items()}
        up = sum(account.bytes_up for account in self._given.values())
        down = sum(account.bytes_down for account in self._given.values())
        return RoundReport(
            sorted(devices, key=lambda device: device.id),
            bytes_up=exchange.bytes_up + up,
            bytes_down=exchange.bytes_down + down,
            note=note,
            tiers={
                "assistants": [asdict(one) | {"note": notes.get(one.id)} for one in assistants],
                "assistant_models": [asdict(outcome) for outcome in own_models],
                "server": {"bytes_up": exchange.bytes_up, "bytes_down": exchange.bytes_down},
                "devices": {"bytes_up": up, "bytes_down": down},
            },
        )
