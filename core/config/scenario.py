"""A whole scenario, and what follows from it for each round."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Annotated, Any, Self

from pydantic import Field
from pydantic import NonNegativeInt as Count
from pydantic import PositiveInt as AtLeastOne

from fedthorn.core.config import limits
from fedthorn.core.config.data import DataSettings
from fedthorn.core.config.federation import FederationSettings
from fedthorn.core.config.sections import (
    AttackGroup,
    AttackSettings,
    ModelSettings,
    PrivacySettings,
    PurifySettings,
    SelectSettings,
    ServerSettings,
    StrategySettings,
    TrainSettings,
)
from fedthorn.core.config.secure import SecureSettings
from fedthorn.core.config.settings import Settings
from fedthorn.core.config.track import TrackSettings
from fedthorn.core.seeds import numpy_generator

POOLED, ALONE = "pooled", "alone"
HELD_OUT_TO_PERSONALISE = 0.2


class Scenario(Settings):
    """One run, simulated or deployed."""

    seed: Count = 0
    """Every random choice derives from it."""
    server_seed: Count | None = None
    """Takes the place of `seed` for the server's own choices, such as whom to sample."""
    rounds: Annotated[int, Field(ge=1, le=limits.MAX_ROUNDS)] = 100
    """How many rounds to run."""
    evaluate_every: AtLeastOne = 10
    """Rounds between evaluations. The last round is always evaluated."""
    observers: list[str] = []
    """Observers of your own, each as `module:Class`. Only the server runs them."""
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    federation: FederationSettings = FederationSettings()
    train: TrainSettings = TrainSettings()
    server: ServerSettings = ServerSettings()
    select: SelectSettings = SelectSettings()
    privacy: PrivacySettings = PrivacySettings()
    secure: SecureSettings = SecureSettings()
    purify: PurifySettings = PurifySettings()
    strategy: StrategySettings = StrategySettings()
    attack: AttackSettings = AttackSettings()
    track: Annotated[TrackSettings, Field(exclude_if=lambda track: not track.to)] = TrackSettings()

    @property
    def secret_seed(self) -> int:
        return self.seed if self.server_seed is None else self.server_seed

    @property
    def federates(self) -> bool:
        """False for the controls that train without any exchange."""
        return self.strategy.name not in (POOLED, ALONE)

    @property
    def private(self) -> bool:
        return self.privacy.epsilon is not None and self.federates

    @property
    def hides_updates(self) -> bool:
        return self.secure.enabled and not self.secure.limits_only and self.federates

    @property
    def held_out_share(self) -> float:
        """Of each client's data. Only under `federation.holdout` does the server hear of it."""
        return self.federation.holdout or HELD_OUT_TO_PERSONALISE * bool(self.train.personalise)

    @property
    def has_personal_models(self) -> bool:
        return bool(self.train.personalise or self.model.local) and self.federates

    @property
    def planned_uploads(self) -> int:
        """How often a client may expect to be asked: the mean, and two deviations more."""
        chance = min(1, self.federation.per_round / self.federation.clients)
        mean = chance * self.rounds
        return min(self.rounds, math.ceil(mean + 2 * math.sqrt(mean * (1 - chance))))

    def attack_groups(self, server_round: int) -> list[frozenset[int]]:
        """For each of `attack.groups`, the clients that carry it out in a round if sampled."""
        clients, drawn, start = self.federation.clients, [], 0
        for group in self.attack.groups:
            end = start + share_of(group.fraction, clients)
            drawn.append(self._drawn("attackers", range(start, end), clients, group, server_round))
            start = end
        return drawn

    def attackers(self, server_round: int) -> frozenset[int]:
        return frozenset().union(*self.attack_groups(server_round))

    def attacking_assistants(self, server_round: int) -> frozenset[int]:
        attack, among = self.attack, self.federation.assistants
        count = attack.assistants if attack.groups else 0
        return self._drawn("assistants", range(count), among, attack, server_round)

    def assistant_of(self, client: int) -> int:
        """At random, in groups of equal size. Clients that are added later take turns."""
        order = _shuffled(self.seed, "assignment", 0, self.federation.clients)
        return (order[client] if client < len(order) else client) % self.federation.assistants

    def all_attackers(self) -> list[int]:
        """The clients that are set to attack in any round."""
        first = 1 if self.attack.schedule == "per-round" else self.rounds
        return sorted(frozenset().union(*map(self.attackers, range(first, self.rounds + 1))))

    @property
    def servers_threads(self) -> int:
        return self.server.threads or self.train.threads

    def with_section(self, section: str, **values: Any) -> Self:
        """A copy with some values of one section replaced."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def _drawn(
        self, purpose: str, places: range, among: int, group: AttackGroup, server_round: int
    ) -> frozenset[int]:
        if server_round < group.start_round:
            return frozenset()
        draw = server_round if self.attack.schedule == "per-round" else 0
        return _drawn_at(places, self.seed, purpose, draw, among)


# Every client asks in every round, so a draw is made only once.
@lru_cache(maxsize=8)
def _shuffled(seed: int, purpose: str, draw: int, among: int) -> list[int]:
    return list(map(int, numpy_generator(seed, purpose, draw).permutation(among)))


@lru_cache(maxsize=8)
def _drawn_at(places: range, seed: int, purpose: str, draw: int, among: int) -> frozenset[int]:
    return frozenset(_shuffled(seed, purpose, draw, among)[places.start : places.stop])


def share_of(fraction: float, count: int) -> int:
    """Rounded as people round: halves go up."""
    return math.floor(fraction * count + 0.5)
