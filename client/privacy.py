"""Training by DP-SGD, within a budget that the site enforces itself, whatever the server asks."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from fedthorn.client.spending import Count, Limit, Spending, count_of
from fedthorn.client.state import ClientState
from fedthorn.client.training import BudgetSpent, Training, Work
from fedthorn.core.config.sections import PrivacySettings
from fedthorn.core.data.examples import Examples
from fedthorn.core.errors import Halt, InputError, RunError
from fedthorn.core.files import append_to_file
from fedthorn.core.privacy.accounting import epsilon_of, steps_for
from fedthorn.core.privacy.dp_sgd import DpSgd
from fedthorn.core.privacy.randomness import Randomness, SeededRandomness, SystemRandomness
from fedthorn.core.privacy.side_effects import ChangedItself
from fedthorn.core.privacy.steps import Steps, extended
from fedthorn.core.privacy.units import Units
from fedthorn.core.training.optimizers import Optimizer
from fedthorn.core.training.weights import Weights
from fedthorn.core.wire.messages import EPSILON

ROOM_BYTES = 8 << 10
"""More than the lines that a site writes as an update leaves."""


@dataclass(frozen=True)
class PrivateTraining(Training, ABC):
    private = True

    settings: PrivacySettings

    def descend(self, work: Work, optimizer: Optimizer) -> Weights:
        train, clip = work.local.settings, self.settings.clip
        steps = steps_for(self.settings, train, self.size(work.examples), work.uploads)
        _require_within([*self.history(), steps], Limit.of(self.settings))
        randomness = self.randomness(work.seed)
        sgd = DpSgd(work.learner, clip, steps.noise, steps.rate, steps.count, randomness)
        try:
            trained = sgd.train(work.local.start, work.examples, train, work.poison, optimizer)
        except Exception:  # an error is an answer too, and a server could provoke one again
            self.charge(steps)
            raise
        self.charge(steps)
        return trained

    def size(self, examples: Examples) -> int:
        return len(Units(examples))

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


@dataclass(frozen=True)
class RehearsedPrivacy(PrivateTraining):
    """A simulated client's count rides along with its state."""

    state: ClientState

    def history(self) -> list[Steps]:
        return [Steps(noise=n, rate=r, count=int(c)) for n, r, c in self.state.spending.tolist()]

    def randomness(self, seed: int) -> Randomness:
        return SeededRandomness(seed)

    def charge(self, steps: Steps) -> None:
        rows = [[one.noise, one.rate, one.count] for one in extended(self.history(), steps)]
        self.state.spend(torch.tensor(rows, dtype=torch.float64))


@dataclass(frozen=True)
class SitePrivacy(PrivateTraining):
    """A deployed site's count outlasts crashes, runs, kits and keys."""

    count: Count
    grouped: bool
    records: Sequence[Path] = ()
    """The files to which the site must add a line before an update can leave."""

    def descend(self, work: Work, optimizer: Optimizer) -> Weights:
        try:
            return super().descend(work, optimizer)
        except ChangedItself as error:  # the model now holds data, and would in each later round
            raise Halt(error) from None

    def describe(self, examples: Examples) -> str:
        limits, spending = self.settings, self.count.read()
        unit = f"each of {self.size(examples):,} groups" if self.grouped else "each example"
        text = f", epsilon {self.spent:.3g} of {limits.epsilon:g} spent at delta {limits.delta:g}"
        text += f" for {unit}"
        if ungrouped := self._groups_after(spending):
            text += f" (the first {ungrouped:,} steps protected only single examples)"
        return text

    def history(self) -> list[Steps]:
        with _halting():
            return self.count.read().all_steps

    def randomness(self, seed: int) -> Randomness:
        return SystemRandomness()

    def charge(self, steps: Steps) -> None:
        with _halting(), ExitStack() as stack:
            for file in self.records:  # all at once, since they may share a disk with the count
                stack.enter_context(_room_in(file))
            stack.enter_context(self.count.locked())
            spending, own = self.count.read(), Limit.of(self.settings)
            stored = spending.limit or own  # a newer process may have lowered it
            for limit in {own, stored}:
                _require_within([*spending.all_steps, steps], limit)
            changes = {"limit": stored, "history": extended(spending.history, steps)}
            self.count.write(
                spending.model_copy(update=changes | {"groups_after": self._groups_after(spending)})
            )

    def _groups_after(self, spending: Spending) -> int | None:
        if self.grouped and spending.groups_after is None:
            return count_of(spending.all_steps)
        return spending.groups_after


def _require_within(history: list[Steps], limit: Limit) -> None:
    if not epsilon_of(history, limit.delta) <= limit.epsilon:
        raise BudgetSpent


@contextmanager
def _halting() -> Iterator[None]:
    """A site that cannot count, or could not send, must not try again in every round."""
    try:
        yield
    except (InputError, RunError) as error:
        raise Halt(error) from None


@contextmanager
def _room_in(file: Path) -> Iterator[None]:
    """Proves that a line can be added. What a crash leaves of the filler is a line cut short."""
    size = file.stat().st_size if file.exists() else 0
    try:
        try:
            append_to_file(file, os.urandom(ROOM_BYTES // 2).hex().encode())
        except OSError as error:
            raise RunError(
                f"cannot write to {file}: {error.strerror}; this round has spent no privacy, "
                "so make room and start the client again"
            ) from None
        yield
    finally:
        if file.is_file() and file.stat().st_size > size:
            os.truncate(file, size)
