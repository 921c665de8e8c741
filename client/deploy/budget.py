"""A deployed site's privacy: the strictest of its operator's, its kit's and its state folder's."""

import hashlib
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_state_path

from fedthorn.client.deploy.lasting import why_passing
from fedthorn.client.spending import Count, Limit
from fedthorn.client.training import Training
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.sections import PrivacySettings
from fedthorn.core.data.examples import Examples
from fedthorn.core.errors import InputError
from fedthorn.core.log import log


@dataclass(frozen=True)
class Budget:
    """What the site's operator asked for."""

    fingerprint: str
    """Of the site's key."""
    epsilon: float | None = None
    delta: float | None = None
    folder: Path | None = None
    raised: float | None = None
    """An epsilon that takes the place of the folder's."""
    records: Sequence[Path] = ()
    """The files to which the site must add a line before an update can leave."""

    @property
    def count(self) -> Count:
        return Count(self.folder or user_state_path("fedthorn"))

    def applied(self, scenario: Scenario) -> Scenario:
        """The scenario with the limit that holds. Nothing is stored."""
        stored = self.count.read().limit
        epsilons = [self.epsilon, scenario.privacy.epsilon, self.raised]
        deltas = [self.delta, scenario.privacy.delta if scenario.private else None]
        if stored and self.raised is None:
            epsilons.append(stored.epsilon)
        if stored and (self.raised is None or self.delta is None):
            deltas.append(stored.delta)
        if self.delta is None and (self.epsilon or (self.raised and not stored)):
            # An epsilon says little beside any delta that a kit may choose.
            deltas.append(PrivacySettings().delta)
        limits = scenario.privacy.model_dump(exclude_none=True)
        for name, values in {"epsilon": epsilons, "delta": deltas}.items():
            if given := [one for one in values if one is not None]:
                limits[name] = min(given)
        if "epsilon" not in limits and self.count.exists():
            raise InputError(
                f"{self.count.folder} holds a privacy count without its limit, and this kit has "
                "none; give the limit once with --epsilon, or for other data name another --state"
            )
        return scenario.model_copy(update={"privacy": PrivacySettings.parse(limits)})

    def check(self, scenario: Scenario) -> None:
        """Refuses the folder as `held` would, and leaves its limit as it is."""
        if self.applied(scenario).private:
            with self._entered():
                pass

    @contextmanager
    def held(self, scenario: Scenario) -> Iterator[None]:
        """Stores the limit, and keeps other clients from the folder. Without privacy, neither."""
        with ExitStack() as stack:
            if self.applied(scenario).private:
                with self._entered():
                    self._store(Limit.of(self.applied(scenario).privacy))
                    sign = self.count.folder / f"{self._signs}{uuid.uuid4().hex}.lock"
                    stack.callback(sign.unlink, missing_ok=True)
                    stack.enter_context(FileLock(sign))
            yield

    def training(self, scenario: Scenario, examples: Examples) -> Training:
        if not scenario.private:
            return Training()
        from fedthorn.client.privacy import SitePrivacy  # Opacus is slow to import

        grouped = examples.groups is not None
        if not grouped and self.count.read().groups_after is not None:
            raise InputError(
                f"the limit in {self.count.folder} protects whole groups, but this kit finds none "
                "in the data; ask for a kit with data.group, or for other data name another --state"
            )
        return SitePrivacy(scenario.privacy, self.count, grouped, self.records)

    @property
    def _signs(self) -> str:
        """How the name of the lock begins that each running process with this key holds."""
        return f"client-{hashlib.sha256(self.fingerprint.encode()).hexdigest()[:16]}-"

    @contextmanager
    def _entered(self) -> Iterator[None]:
        folder = self.count.folder
        if why := why_passing(folder):
            raise InputError(
                f"the privacy count would not last: {folder} {why}; name a folder on a disk with "
                "--state, or in a container a named volume, as in --volume NAME:/state"
            )
        with self.count.locked():
            for sign in list(folder.glob("client-*.lock")):
                if not _is_held(sign):
                    sign.unlink(missing_ok=True)
                elif not sign.name.startswith(self._signs):
                    raise InputError(
                        f"another client is using {folder}, which holds one site's privacy count; "
                        "two clients need two folders, so give each its own with --state"
                    )
            yield

    def _store(self, limit: Limit) -> None:
        spending = self.count.read()
        self.count.write(spending.model_copy(update={"limit": limit}))
        if limit.epsilon < (asked := self.raised or self.epsilon or 0):
            by_folder = spending.limit and spending.limit.epsilon < asked and not self.raised
            log.warning(
                "epsilon is %g, not %g: %s",
                limit.epsilon,
                asked,
                f"only --raise-epsilon loosens the limit in {self.count.folder}"
                if by_folder
                else "the kit's limit and --epsilon hold where they are stricter",
            )


def _is_held(lock: Path) -> bool:
    try:
        with FileLock(lock, timeout=0):
            return False
    except Timeout:
        return True
