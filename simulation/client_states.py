"""What simulated clients keep between rounds.

Any worker can be any client, so the driver holds their states, and each rides along with the
messages to and from its node. This happens below the Grid: no rule sees them, and they count as no
traffic.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from flwr.app import ArrayRecord, Message, MessageType, RecordDict
from torch import Tensor

from fedthorn.client.state import ClientState
from fedthorn.core.wire.messages import address, from_record, records_in, to_record
from fedthorn.simulation.engines.grid import Carry
from fedthorn.strategies.state import State, joined

RECORD = "client-states"

States = defaultdict[int, ClientState]


@dataclass(frozen=True)
class CarryStates:
    """The driver's end."""

    carry: Carry
    store: State
    """Every client's tensors, each under `client.name`."""
    clients_behind: Callable[[int], Iterable[int]]

    def __call__(self, messages: list[Message]) -> list[Message]:
        if not messages or messages[0].metadata.message_type != MessageType.TRAIN:
            return self.carry(messages)
        states = by_client(self.store)
        replies = self.carry([self._with_states(message, states) for message in messages])
        for reply in replies:
            if reply.has_content() and RECORD in reply.content:
                self.store.update(from_record(records_in(reply.content, ArrayRecord)[RECORD]))
                del reply.content[RECORD]
        return replies

    def _with_states(self, message: Message, states: States) -> Message:
        about = message.metadata
        own = flat({one: states[one] for one in self.clients_behind(about.dst_node_id)})
        content = RecordDict({**message.content, RECORD: to_record(own)})
        return address(
            content, about.dst_node_id, about.message_type, int(about.group_id), about.run_id
        )


def states_in(message: Message) -> States:
    record = records_in(message.content, ArrayRecord).get(RECORD)
    return by_client(from_record(record) if record else {})


def attach_changed(reply: Message | None, states: States) -> None:
    changed = flat({client: state for client, state in states.items() if state.changed})
    if changed and reply is not None and reply.has_content():
        reply.content[RECORD] = to_record(changed)


def by_client(tensors: Mapping[str, Tensor]) -> States:
    grouped: defaultdict[int, State] = defaultdict(dict)
    for key, tensor in tensors.items():
        client, _, name = key.partition(".")
        grouped[int(client)][name] = tensor
    return defaultdict(ClientState, {client: ClientState(own) for client, own in grouped.items()})


def flat(states: Mapping[int, ClientState]) -> State:
    return joined({str(client): state.tensors() for client, state in states.items()})
