"""The assistants' reports on their devices, checked and merged into the round's report."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from fedthorn.core.wire.outcomes import AssistantOutcome, Outcome, Tiers, Traffic
from fedthorn.core.wire.reasons import Reason
from fedthorn.strategies.coordinator import RoundReport
from fedthorn.strategies.dispatch import Inbox
from fedthorn.strategies.fedta.protocol import AssistantReport
from fedthorn.strategies.gate import BadReply
from fedthorn.strategies.round import RoundResult

NOT_ITS_OWN = Reason("foreign-devices", "it speaks of devices that are not its own")


@dataclass(frozen=True)
class Reports:
    inbox: Inbox
    """The replies whose reports are in order."""
    by_assistant: Mapping[int, AssistantReport]
    rule_states: Mapping[int, Tensor | None]
    """Each assistant's rule's state, as bytes that the server stores and never opens."""

    @classmethod
    def read(cls, inbox: Inbox, assistant_of: Callable[[int], int]) -> "Reports":
        sound = replace(inbox, contents={}, missing=dict(inbox.missing))
        reports, states = {}, {}
        for assistant, content in inbox.contents.items():
            try:
                report, state = AssistantReport.read(content)
                devices = [device.id for device in report.devices]
                owners = set(map(assistant_of, devices))
                if len(set(devices)) < len(devices) or owners - {assistant}:
                    raise BadReply(NOT_ITS_OWN)
            except BadReply as error:
                sound.missing[assistant] = error.reason
            else:
                sound.contents[assistant] = content
                reports[assistant], states[assistant] = report, state
        return cls(sound, reports, states)

    def merged(self, students: RoundResult, own_models: RoundResult) -> RoundReport:
        """A device's weight is its share at its assistant times that assistant's at the server."""
        reports, inbox = self.by_assistant, self.inbox
        devices = [
            replace(Outcome(**dict(device)), weight=device.weight * assistant.weight)
            for assistant in students.outcomes
            if assistant.id in reports
            for device in reports[assistant.id].devices
        ]
        notes = {assistant: report.note for assistant, report in reports.items()}
        assistants = [AssistantOutcome(**vars(a), note=notes.get(a.id)) for a in students.outcomes]
        up = sum(report.bytes_up for report in reports.values())
        down = sum(report.bytes_down for report in reports.values())
        return RoundReport(
            sorted(devices, key=lambda device: device.id),
            bytes_up=inbox.bytes_up + up,
            bytes_down=inbox.bytes_down + down,
            note=students.note or own_models.note,
            tiers=Tiers(
                assistants,
                own_models.outcomes,
                server=Traffic(inbox.bytes_up, inbox.bytes_down),
                devices=Traffic(up, down),
            ),
        )
