"""Training by DP-SGD, within a budget that the site enforces itself, whatever the server asks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from filelock import FileLock

from fedthorn.client.state import ClientState
from fedthorn.client.training import BudgetSpent, Training
from fedthorn.client.turn import Turn
from fedthorn.core.config.sections import PrivacySettings
from fedthorn.core.config.settings import Settings
from fedthorn.core.data.examples import Examples
from fedthorn.core.errors import InputError
from fedthorn.core.files import read_json, replace_file, sync_folder
from fedthorn.core.privacy.accounting import Steps, epsilon_of, extended, steps_for
from fedthorn.core.privacy.dp_sgd import DpSgd
from fedthorn.core.privacy.randomness import Randomness, SeededRandomness, SystemRandomness
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.optimizers import Optimizer
from fedthorn.core.training.weights import Weights
from fedthorn.core.wire.messages import EPSILON, Orders


class Spending(Settings):
    """The file that a deployed site keeps for a key."""

    format: Literal[1] = 1
    history: list[Steps]


@dataclass(frozen=True)
class PrivateTraining(Training, ABC):
    private = True

    settings: PrivacySettings

    def __call__(
        self,
        learner: Learner,
        turn: Turn,
        examples: Examples,
        orders: Orders,
        optimizer: Optimizer,
        seed: int,
    ) -> Weights:
        steps = steps_for(self.settings, orders.train, len(examples), orders.uploads)
        self.with_room_for(steps)
        randomness, mu = self.randomness(seed), orders.proximal_mu
        sgd = DpSgd(learner, self.settings.clip, steps.noise, steps.rate, steps.count, randomness)
        try:
            return sgd.train(
                turn.received,
                examples,
                orders.train,
                turn.batches,
                proximal_mu=mu,
                optimizer=optimizer,
            )
        finally:  # an error is an answer too, and a server could provoke one again and again
            self.charge(steps)

    @property
    def description(self) -> str:
        limits = self.settings
        return f", epsilon {self.spent:.3g} of {limits.epsilon:g} spent at delta {limits.delta:g}"

    def claims(self) -> dict[str, float]:
        return {EPSILON: self.spent}

    @abstractmethod
    def history(self) -> list[Steps]: ...

    @abstractmethod
    def randomness(self, seed: int) -> Randomness: ...

    @abstractmethod
    def charge(self, steps: Steps) -> None:
        """Counts an update before it leaves, or raises `BudgetSpent`."""

    @property
    def spent(self) -> float:
        return epsilon_of(self.history(), self.settings.delta)

    def with_room_for(self, steps: Steps) -> list[Steps]:
        history = extended(self.history(), steps)
        if not epsilon_of(history, self.settings.delta) <= (self.settings.epsilon or 0):
            raise BudgetSpent
        return history


@dataclass(frozen=True)
class RehearsedPrivacy(PrivateTraining):
    """A simulated client's count rides along with its state."""

    state: ClientState

    def history(self) -> list[Steps]:
        return [Steps(noise=n, rate=r, count=int(c)) for n, r, c in self.state.spending.tolist()]

    def randomness(self, seed: int) -> Randomness:
        return SeededRandomness(seed)

    def charge(self, steps: Steps) -> None:
        rows = [[one.noise, one.rate, one.count] for one in self.with_room_for(steps)]
        self.state.spend(torch.tensor(rows, dtype=torch.float64))


@dataclass(frozen=True)
class SitePrivacy(PrivateTraining):
    """A deployed site's count outlasts crashes, and every run that its key takes part in."""

    file: Path

    def history(self) -> list[Steps]:
        return read_json(self.file, Spending).history if self.file.exists() else []

    def randomness(self, seed: int) -> Randomness:
        return SystemRandomness()

    def charge(self, steps: Steps) -> None:
        with self.locked():
            replace_file(self.file, Spending(history=self.with_room_for(steps)).model_dump_json())
            sync_folder(self.file.parent)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Two processes may hold one key."""
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.file.with_suffix(".lock")):
                yield
        except OSError as error:
            raise InputError(
                f"cannot keep the privacy count in {self.file.parent}: {error.strerror}; "
                "name a lasting folder that this site can write with --state"
            ) from None
