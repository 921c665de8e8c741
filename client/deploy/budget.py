"""A deployed site's privacy: the stricter of its operator's and its kit's, counted for its key."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_state_path

from fedthorn.client.training import Training
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.sections import PrivacySettings
from fedthorn.core.log import log


@dataclass(frozen=True)
class Budget:
    """What the site's operator asked for."""

    fingerprint: str
    """Of the site's key."""
    epsilon: float | None = None
    delta: float | None = None
    folder: Path | None = None

    def applied(self, scenario: Scenario) -> Scenario:
        limits = scenario.privacy.model_dump(exclude_none=True)
        # An epsilon says little beside any delta that a kit may choose.
        delta = PrivacySettings().delta if self.epsilon and self.delta is None else self.delta
        for name, own in {"epsilon": self.epsilon, "delta": delta}.items():
            if own is not None:
                limits[name] = min(own, limits[name]) if scenario.private else own
        return scenario.model_copy(update={"privacy": PrivacySettings.parse(limits)})

    def training(self, scenario: Scenario) -> Training:
        name = hashlib.sha256(self.fingerprint.encode()).hexdigest()[:32]
        file = (self.folder or user_state_path("fedthorn")) / f"privacy-{name}.json"
        if not scenario.private:
            if os.path.exists(file):  # noqa: PTH110 (it never raises)
                log.warning(
                    "this key has trained with privacy before, but now has none; see --epsilon"
                )
            return Training()
        from fedthorn.client.privacy import SitePrivacy  # Opacus is slow to import

        privacy = SitePrivacy(scenario.privacy, file)
        with privacy.locked():
            privacy.history()
        return privacy
