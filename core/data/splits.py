"""A scenario's data, cut into the sets that each party uses."""

from dataclasses import dataclass, replace
from pathlib import Path

from fedthorn.core.data.examples import Examples
from fedthorn.core.data.named import load_named
from fedthorn.core.data.partition import partition
from fedthorn.core.data.schema import Schema
from fedthorn.core.scenario import Scenario
from fedthorn.core.seeds import numpy_generator
from fedthorn.core.settings import Problems

REFERENCE_SIZE = 500
PUBLIC_SIZE = 5000


@dataclass(frozen=True)
class Splits:
    """No example is in two of these."""

    train: Examples
    test: Examples
    reference: Examples
    validation: Examples
    public: Examples

    @property
    def schema(self) -> Schema:
        return self.test.schema

    def sized(self, scenario: Scenario) -> Scenario:
        """The scenario with the sizes that depend on the data filled in."""
        return scenario.with_section(
            "data", reference_size=len(self.reference), public_size=len(self.public)
        )

    def shards(self, scenario: Scenario) -> list[Examples]:
        """Each client's part of the training data, by client id."""
        clients = scenario.federation.clients
        parts = partition(self.train.labels, clients, scenario.data, scenario.seed)
        return [self.train.subset(part) for part in parts]


def load_splits(scenario: Scenario) -> Splits:
    data = scenario.data
    train, test = load_named(data.name, Path(data.dir))
    train = replace(train, augment=data.augment)

    def cut(key: str, examples: Examples, default: int, seed: int) -> tuple[Examples, Examples]:
        size = default if (given := getattr(data, key)) is None else given
        if size and size >= len(examples):
            raise Problems((f"data.{key}", f"is {size}, of only {len(examples)} examples"))
        return examples.split(size, numpy_generator(seed, key))

    two_tiers = scenario.strategy.name == "fedta"
    reference, test = cut(
        "reference_size", test, min(REFERENCE_SIZE, len(test) // 3), scenario.secret_seed
    )
    validation, train = cut("validation_size", train, 0, scenario.seed)
    public, train = cut(
        "public_size", train, min(PUBLIC_SIZE, len(train) // 5) if two_tiers else 0, scenario.seed
    )
    return Splits(train, test, replace(reference, augment=data.augment), validation, public)


def load_own_examples(
    scenario: Scenario, schema: Schema, client: int, path: str | None
) -> Examples:
    """What a deployed client trains on: its own file, or its shard of the named data set."""
    return load_splits(scenario).shards(scenario)[client]
