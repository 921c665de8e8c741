"""A scenario's data, cut into the sets that each party uses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.examples import Examples, Rows
from fedthorn.core.data.named import load_named
from fedthorn.core.data.partition import group, partition
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.seeds import numpy_generator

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
    site_names: Sequence[str] = ()
    site_of_row: Rows | None = None
    """With `data.split_by`, the site that each row of the training file belongs to."""

    @property
    def schema(self) -> Schema:
        return self.test.schema

    def changed(self, change: Callable[[Examples], Examples], *names: str) -> Splits:
        return replace(self, **{name: cast(Any, change(getattr(self, name))) for name in names})

    def sized(self, scenario: Scenario) -> Scenario:
        """The scenario with the sizes that depend on the data filled in: of sets, and of models."""
        cut = [name for name in ("reference", "public") if getattr(scenario.data, name) is None]
        sizes = {f"{name}_size": len(getattr(self, name)) for name in cut}
        scenario = scenario.with_section("data", **sizes)
        if not scenario.two_tiers:
            return scenario
        given = scenario.model.model_dump(exclude_unset=True)
        family = "cnn" if self.schema.kind == "image" and given.get("name") != "mlp" else "mlp"
        suited = {"name": family, "assistant": f"{family}-medium", "teacher": f"{family}-large"}
        return scenario.with_section("model", **suited | given)

    def shards(self, scenario: Scenario) -> list[Rows]:
        """Each client's positions in `train`, by client id."""
        clients = scenario.federation.clients
        if not len(self.train):
            raise Problems(("data.path", "must be given: the clients need data to train on"))
        if self.site_of_row is None:
            return partition(self.train.labels, clients, scenario.data, scenario.seed)
        if clients != len(self.site_names):
            sites = f"data.split_by gives {len(self.site_names)} sites"
            raise Problems(("federation.clients", f"is {clients}, but {sites}"))
        return group(self.site_of_row[self.train.rows], clients)


def load_splits(scenario: Scenario) -> Splits:
    if scenario.data.name is None:
        splits = _load_own(scenario)
    else:
        train, test = load_named(scenario.data.name, Path(scenario.data.dir))
        splits = _cut(scenario, {"path": train, "test": test})
    augment = scenario.data.augment
    return splits.changed(lambda one: replace(one, augment=augment), "train", "reference", "public")


def load_site(scenario: Scenario, schema: Schema, client: int, location: str | None) -> Examples:
    """What a deployed client trains on: its own data, or its shard of a named data set."""
    from fedthorn.core.data.load import open_under

    if location is not None:
        return replace(open_under(schema, location).examples(schema), augment=scenario.data.augment)
    if scenario.data.name is None:
        raise InputError("this federation trains on each site's own data: name yours with --data")
    splits = load_splits(scenario)
    return splits.train.subset(splits.shards(scenario)[client])


def _load_own(scenario: Scenario) -> Splits:
    from fedthorn.core.data.cells import vocabulary
    from fedthorn.core.data.datasets import RawDataset
    from fedthorn.core.data.load import describe, open_raw, with_scaling
    from fedthorn.core.data.tables import RawTable

    data = scenario.data
    files = {key: open_raw(location, data.label) for key, location in data.locations.items()}
    first = next(iter(files.values()))
    # A simulation knows no more of the sites' data than a deployed server would.
    servers = [raw for key, raw in files.items() if key != "path" or not data.server_has_its_own]
    plain = describe(servers, data)
    splits = _cut(scenario, {key: raw.examples(plain) for key, raw in files.items()})

    schema = with_scaling(
        plain,
        [splits.reference, splits.public, splits.test],
        inputs=data.standardise and not isinstance(first, RawDataset),
    )
    splits = splits.changed(
        lambda one: replace(one, schema=schema, labels=schema.task.scaled(one.labels)),
        *("train", "test", "reference", "validation", "public"),
    )
    if data.split_by is None or data.path is None:
        return splits
    if not isinstance(first, RawTable):
        raise Problems(("data.split_by", "takes a column, but data.path is not a table"))
    cells = first.file.column(data.split_by)
    names = vocabulary([cells], "the file")
    return replace(splits, site_names=names, site_of_row=cells.codes(names, "split_by"))


def _cut(scenario: Scenario, given: dict[str, Examples]) -> Splits:
    """Make the sets that the scenario does not give out of those that it does."""
    data = scenario.data
    pools = {"path": next(iter(given.values())).subset(np.arange(0))} | given

    def take(name: str, pool: str, size: int | None, default: int, seed: int) -> Examples:
        if name in given:
            return given[name]
        size, held = default if size is None else size, len(pools[pool])
        if size and size >= held:
            raise Problems((f"data.{name}_size", f"is {size}, of only {held} examples"))
        taken, pools[pool] = pools[pool].split(size, numpy_generator(seed, f"{name}_size"))
        return taken

    if "test" not in given:
        if (count := len(pools["path"])) < 4:
            raise InputError(f"{data.path} has only {count} examples; too few to split")
        size = min(count - 1, max(1, round(data.test_fraction * count)))
        pools["test"] = take("test", "path", None, size, scenario.seed)
    # A test file of the user's own stays whole, if there is anything else to take from.
    pool = "path" if data.test and data.path else "test"
    fitting = min(REFERENCE_SIZE, len(pools[pool]) // (3 if pool == "test" else 10))
    reference = take("reference", pool, data.reference_size, fitting, scenario.secret_seed)
    validation = take("validation", "path", data.validation_size, 0, scenario.seed)
    fitting = min(PUBLIC_SIZE, len(pools["path"]) // 5) if scenario.two_tiers else 0
    public = take("public", "path", data.public_size, fitting, scenario.seed)
    return Splits(pools["path"], pools["test"], reference, validation, public)
