"""Thorn's typed state, to and from the tensors of a checkpoint."""

from typing import NamedTuple

import torch

from fedthorn.core.log import log
from fedthorn.strategies.rules.thorn.constants import Constants
from fedthorn.strategies.rules.thorn.inquiry import Case
from fedthorn.strategies.rules.thorn.ledger import Ledger
from fedthorn.strategies.rules.thorn.step import Server
from fedthorn.strategies.sketch import Sketch
from fedthorn.strategies.state import State, joined, section


class Memory(NamedTuple):
    ledger: Ledger
    server: Server
    sketch: Sketch
    """One for the whole run, so that histories add up. Clients do not know its seed."""
    triggers: State
    case: Case = Case()

    @classmethod
    def read(cls, state: State, blocks: int, buckets: int, seed: int) -> "Memory":
        if "sketch_seed" not in state:
            return _upgraded(state, Ledger.empty(blocks, buckets), Sketch(buckets, seed % 2**63))
        ledger, server = Ledger(**section("ledger", state)), Server(**section("server", state))
        sketch = Sketch(buckets, int(state["sketch_seed"]))
        return cls(
            ledger, server, sketch, section("triggers", state), Case(**section("case", state))
        )

    @property
    def blocks(self) -> int:
        return self.ledger.helps.shape[1]

    def write(self, state: State) -> None:
        parts = {name: getattr(self, name)._asdict() for name in ("ledger", "server", "case")}
        state.clear()
        # A checkpoint takes no tensor twice, and the server's blank ones are one tensor.
        flat = joined(parts | {"triggers": self.triggers}).items()
        state |= {name: one if one.ndim else one.clone() for name, one in flat}
        state["sketch_seed"] = torch.tensor(self.sketch.seed)


def _upgraded(state: State, ledger: Ledger, sketch: Sketch) -> Memory:
    """From no state, or from that of release 0.1 or 0.2, which had no sketches."""
    if "ledger" in state:
        log.warning("Thorn has changed since this run was saved, and judges each client afresh")
        return Memory(ledger, Server(taught=torch.tensor(Constants().learnt_by_heart)), sketch, {})
    if "entries" in state:
        ledger, _ = ledger.with_clients(state["clients"].view(torch.uint64).tolist())
        ledger = ledger._replace(
            **dict(zip(Ledger._fields[1:5], state["entries"].T.contiguous(), strict=False))
        )
    server = {name: one for name, one in state.items() if name in Server._fields[:5]}
    if "shadow" in state:
        server |= {"shadow": state["shadow_of_half"], "alone": state["shadow"]}
    triggers = {name: one for name, one in state.items() if name.startswith("watched")}
    return Memory(ledger, Server(**server), sketch, triggers)
