"""A status, as `fedthorn status --json` prints it. Times are in seconds since 1970."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

Role = Literal["server", "simulation", "comparison", "site", "assistant", "helper"]
OwnState = Literal["starting", "running", "finished", "stopped", "failed"]
State = OwnState | Literal["frozen", "dead", "unfinished"]
"""No process says the last three of itself."""
Connection = Literal["connected", "not-joined", "lost", "left", "revoked"]
Awaiting = Literal["join", "quorum", "answer", "fetch", "connection", "work"]


@dataclass(frozen=True)
class Answer:
    round: int
    time: float | None = None


@dataclass(frozen=True)
class Score:
    metric: str
    value: float | None
    round: int


@dataclass(frozen=True)
class Wait:
    reason: Awaiting
    names: Sequence[str]
    until: float | None = None


@dataclass(frozen=True)
class SiteStatus:
    """A site, an assistant or the helper. What is not known of it is `None`."""

    role: Role
    id: int
    name: str
    connection: Connection | None = None
    standing: str | None = None
    last_answer: Answer | None = None
    reason: str | None = None
    """Why its last update went unused, if it did."""
    code: str | None = None
    updates: int | None = None
    refusals: int | None = None
    epsilon: float | None = None


@dataclass(frozen=True)
class Runs:
    """Those of a comparison."""

    planned: int
    finished: int
    failed: int


@dataclass(frozen=True)
class Status:
    role: Role
    state: State = "running"
    error: str | None = None
    heartbeat: float | None = None
    """The process's last sign of life."""
    round: int = 0
    """The last that is finished, or for those who join a server, the last that they heard of."""
    rounds: int | None = None
    round_ended: float | None = None
    round_seconds: float | None = None
    seconds_left: float | None = None
    activity: str | None = None
    waiting: Wait | None = None
    note: str | None = None
    """Why the last round left the model as it was, or why the server is out of reach."""
    score: Score | None = None
    epsilon_limit: float | None = None
    clients: int | None = None
    """How many the scenario has. `sites` lacks simulated ones that no round has sampled."""
    sites: Sequence[SiteStatus] = ()
    runs: Runs | None = None
    format: Literal[1] = 1

    @property
    def is_over(self) -> bool:
        return self.state not in ("starting", "running", "frozen")

    @property
    def is_well(self) -> bool:
        return self.state in ("starting", "running", "finished")

    def without_process(self) -> "Status":
        """What still holds of it once the process is gone."""
        sites = [replace(site, connection=None) for site in self.sites]
        state = self.state if self.is_over else "dead"
        return replace(
            self, state=state, seconds_left=None, activity=None, waiting=None, sites=sites
        )


@dataclass(frozen=True)
class Links:
    """The connections of a server or an assistant at one moment."""

    members: Sequence[SiteStatus] = ()
    waiting: Wait | None = None
