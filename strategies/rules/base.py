"""What a rule is given, and what it gives back."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from pydantic import NonNegativeInt, ValidationInfo, model_validator

from fedthorn.core.config.catalog import STRATEGIES, Catalog
from fedthorn.core.config.settings import Problems, Settings
from fedthorn.core.config.topology import RoundSize
from fedthorn.core.scratch import IN_MEMORY, Scratch
from fedthorn.core.wire.outcomes import Trial
from fedthorn.core.wire.reasons import NOT_PICKED, Reason
from fedthorn.strategies.aggregator import Aggregator, InTheClear

if TYPE_CHECKING:
    from torch import Tensor

    from fedthorn.strategies.reference import Reference

ALL_REFUSED = Reason("all-refused", "every update was refused")
TOO_FEW_TO_HIDE = Reason("too-few-to-hide", "too few clients count for a sum to hide each of them")
NOT_FINITE = Reason("loss-not-finite", "its loss on the reference set is not finite")


@dataclass(frozen=True)
class Context:
    """All that a rule may know. It never holds the attackers or the test set."""

    clients: Sequence[int]
    """Whose update each row is."""
    counts: Sequence[int | None] = ()
    """How many examples each client claims to hold."""
    lr: float | None = None
    """The step size of the clients' gradient descent, where it is known."""
    seed: int = 0
    """The seed of this round's random choices."""
    state: dict[str, Tensor] = field(default_factory=dict)
    """The rule's memory from round to round. It goes into the checkpoint."""
    model: Tensor | None = None
    """The current parameters."""
    reference_set: Reference | None = None
    scratch: Scratch = IN_MEMORY
    """Room for any further n x d matrix."""
    prepared: dict[str, Any] = field(default_factory=dict)
    """Where the rule may keep, for this round only, what does not depend on the updates."""
    round: int = 0
    """Its number, if the rule may take the model back to an earlier one. FedTA's tiers may not."""

    @property
    def reference(self) -> Reference:
        assert self.reference_set is not None, "a rule that uses it must set needs_reference"
        return self.reference_set


@dataclass(frozen=True)
class Verdict:
    update: Tensor | None
    """What to add to the model; with `None` it stays as it is."""
    weights: Tensor | None = None
    """Each row's share in the update. Left out, the rows that were not refused share equally."""
    reasons: Mapping[int, Reason | str] = field(default_factory=dict)
    """Why a row was refused, by row number."""
    scores: Mapping[str, Tensor] = field(default_factory=dict)
    """The numbers behind the decision, one per row."""
    note: Reason | str | None = None
    standings: Sequence[str] = ()
    """A word on each row's client, from a rule that remembers them. `flagged` means bad."""
    mean: Tensor | None = None
    """The clients' updates as one, from a rule whose `update` also holds a step of its own."""
    trial: Trial | None = None
    back_to: int | None = None
    """If `update` undoes rounds, the last one that stands. The server's optimiser starts afresh."""

    @classmethod
    def mix(
        cls,
        updates: Tensor | Aggregator,
        weights: Tensor | None = None,
        reasons: Mapping[int, Reason | str] | None = None,
        **scores: Tensor,
    ) -> Verdict:
        """The weighted mean of the rows that were not refused."""
        reasons = reasons or {}
        weights = torch.ones(len(updates)) if weights is None else weights
        shares = weights.to("cpu", torch.float64, copy=True)
        shares[list(reasons)] = 0
        if not shares.any():
            return cls(None, shares, reasons, scores, ALL_REFUSED)
        held = updates if isinstance(updates, Aggregator) else InTheClear(updates)
        if not (shares := held.capped(shares)).any():
            return cls(None, shares, reasons, scores, TOO_FEW_TO_HIDE)
        shares /= shares.sum()
        return cls(held.weighted_sum(shares), shares, reasons, scores)


class Rule(Settings):
    """Turns a round's updates into one. Its fields are its parameters in a scenario."""

    catalog: ClassVar[Catalog] = STRATEGIES
    needs_reference: ClassVar[bool] = False
    needs_clients: ClassVar[bool] = True
    needs_attackers: ClassVar[bool] = False
    """Whether the attackers' replies are dropped for it, which only a simulation can do."""
    remembers_clients: ClassVar[bool] = False
    """Whether it keeps a record of each client, so that each row must be one client's own."""

    @abstractmethod
    def __call__(self, updates: Tensor, context: Context) -> Verdict:
        """`updates` is n x d, finite, with at least `fewest_updates` rows, and must not change."""

    def prepare(self, context: Context) -> None:
        """Fills `context.prepared`. It is called only where the server would otherwise wait."""

    def judge(self, updates: Aggregator, context: Context) -> Verdict:
        """What a round calls."""
        return self(updates.rows(), context)

    @property
    def fewest_updates(self) -> int:
        """The fewest updates that it works on. With fewer, the model stays as it is."""
        return 1

    @property
    def client_config(self) -> dict[str, float]:
        """What it adds to the clients' settings, as FedProx does its `proximal-mu`."""
        return {}

    @model_validator(mode="after")
    def _can_be_honoured(self, info: ValidationInfo) -> Self:
        if not isinstance(size := info.context, RoundSize):
            return self
        if self.needs_attackers and not size.simulated:
            raise Problems(("name", "only a simulation knows who the attackers are"))
        if size.hidden and self.needs_clients and not isinstance(self, LinearRule):
            cure = "use thorn, fltrust, fedavg or fedprox, with no transform"
            raise Problems(("name", f"it needs whole updates, which [secure] hides; {cure}"))
        if self.fewest_updates > size.updates:
            f = getattr(self, "f", None)
            key, given = ("name", "") if f is None else ("f", f"with f = {f} ")
            needs = f"needs {self.fewest_updates} updates, but a round has {size.updates}"
            raise Problems((key, f"{given}this rule {needs}"))
        return self


class LinearRule(Rule):
    """A rule that needs only measurements of the updates and their weighted sum, and no rows."""

    @abstractmethod
    def judge(self, updates: Aggregator, context: Context) -> Verdict: ...

    def within(self, numbers: int) -> Self:
        """Itself with no more `numbers`, or else with as few as it can do with."""
        return self

    @property
    def numbers(self) -> int:
        """How many it takes of each update: one for each direction, and for each bucket."""
        return 0

    def __call__(self, updates: Tensor, context: Context) -> Verdict:
        return self.judge(InTheClear(updates), context)


class ExpectsAttackers(Rule):
    """A rule that must be told how many updates are bad."""

    f: NonNegativeInt
    """How many of a round's updates to expect from attackers."""

    @property
    def fewest_updates(self) -> int:
        return self.f + 1

    @model_validator(mode="before")
    @classmethod
    def _as_many_as_attack(cls, given: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        # No other default is safe: with f = 0 most of these rules are the plain mean.
        if isinstance(size := info.context, RoundSize) and size.attackers is not None:
            return {"f": size.attackers} | given
        return given


def refuse(rows: Tensor, reason: Reason) -> dict[int, Reason]:
    """The same reason for several rows, given by number or as a mask."""
    numbers = rows.nonzero().ravel() if rows.dtype == torch.bool else rows
    return dict.fromkeys(numbers.tolist(), reason)


def outranked(rows: Tensor, among: int, reason: Reason) -> dict[int, Reason]:
    """Rows that are dropped by their rank. If that befalls most, it is held against none."""
    dropped = refuse(rows, reason)
    return dict.fromkeys(dropped, NOT_PICKED) if 2 * len(dropped) > among else dropped
