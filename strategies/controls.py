"""Controls without any federation: all the data in one place, and each site by itself."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from fedthorn.core.config.catalog import STRATEGIES, Catalog
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.config.settings import Settings
from fedthorn.core.data.examples import Examples


class Control(Settings):
    catalog: ClassVar[Catalog] = STRATEGIES

    @abstractmethod
    def training_sets(self, sites: Sequence[Examples]) -> dict[str, Examples]:
        """What each model trains on, by the model's name."""

    def settings(self, scenario: Scenario) -> TrainSettings:
        return scenario.train


class Pooled(Control):
    """A control: one model on all the clients' data, with a whole round's clients in each batch."""

    def training_sets(self, sites: Sequence[Examples]) -> dict[str, Examples]:
        rows, labels = (
            np.concatenate(part) for part in zip(*((s.rows, s.labels) for s in sites), strict=True)
        )
        return {"model": Examples(sites[0].source, rows, labels, sites[0].schema, sites[0].augment)}

    def settings(self, scenario: Scenario) -> TrainSettings:
        # So it takes as many steps as the federation, and sees as many examples.
        batch_size = scenario.train.batch_size * scenario.federation.per_round
        return scenario.train.model_copy(update={"batch_size": batch_size})


class Alone(Control):
    """A control: each client trains a model of its own. The result is the mean over them."""

    def training_sets(self, sites: Sequence[Examples]) -> dict[str, Examples]:
        largest_first = sorted(enumerate(sites), key=lambda pair: -len(pair[1]))
        return {f"site-{number}": examples for number, examples in largest_first if len(examples)}
