"""The count in a state folder: a site's limit on privacy, and the steps that it has taken."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock

from fedthorn.core.config.sections import PrivacySettings
from fedthorn.core.config.settings import Settings
from fedthorn.core.errors import InputError
from fedthorn.core.files import read_json, replace_file, sync_folder
from fedthorn.core.privacy.steps import Steps

FILE = "privacy-count.json"
KEYS_FILE = re.compile(r"privacy-[0-9a-f]{32}\.json")


class Limit(Settings):
    epsilon: float
    delta: float

    @classmethod
    def of(cls, settings: PrivacySettings) -> "Limit":
        return cls(epsilon=settings.epsilon or 0, delta=settings.delta)


class Spending(Settings):
    format: Literal[2] = 2
    limit: Limit | None = None
    history: list[Steps] = []
    by_key: dict[str, list[Steps]] = {}
    """The counts of format 1, by file name, so that none is added twice."""
    groups_after: int | None = None
    """How many steps were taken before groups became the unit."""

    @property
    def all_steps(self) -> list[Steps]:
        return [one for steps in (*self.by_key.values(), self.history) for one in steps]


class KeysSpending(Settings):
    """Format 1 had a file for each key, and no limit."""

    format: Literal[1] = 1
    history: list[Steps]


@dataclass(frozen=True)
class Count:
    folder: Path

    def exists(self) -> bool:
        return any(name == FILE or KEYS_FILE.fullmatch(name) for name in self._names())

    def read(self) -> Spending:
        """Files of format 1 stay where they are, since their release may still add to them."""
        names = self._names()
        spending = read_json(self.folder / FILE, Spending) if FILE in names else Spending()
        by_key = dict(spending.by_key)
        for name in filter(KEYS_FILE.fullmatch, names):
            history = read_json(self.folder / name, KeysSpending).history
            by_key[name] = max(history, by_key.get(name, []), key=count_of)
        return spending.model_copy(update={"by_key": by_key})

    def write(self, spending: Spending) -> None:
        replace_file(self.folder / FILE, spending.model_dump_json())
        sync_folder(self.folder)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Two processes with one key overlap while the newer takes over."""
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with FileLock(self.folder / "privacy-count.lock"):
                yield
        except OSError as error:
            raise self._unusable(error) from None

    def _names(self) -> list[str]:
        try:
            return sorted(one.name for one in self.folder.iterdir())
        except OSError as error:
            if os.path.isdir(self.folder):  # noqa: PTH112 (it never raises)
                raise self._unusable(error) from None
            return []

    def _unusable(self, error: OSError) -> InputError:
        return InputError(
            f"cannot keep the privacy count in {self.folder}: {error.strerror}; --state must name "
            "a lasting folder that this site can write, with room on its disk"
        )


def count_of(history: list[Steps]) -> int:
    return sum(steps.count for steps in history)
