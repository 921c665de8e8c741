"""A scenario's data, cut into the sets that each party uses."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from fedthorn.core.config.from_run import scores_earlier_reference, start_file
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.settings import Problems
from fedthorn.core.config.topology import topology_of
from fedthorn.core.data.checks import check_inputs, profiled
from fedthorn.core.data.coarse import rounded_count
from fedthorn.core.data.copies import with_clusters
from fedthorn.core.data.earlier import Earlier
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.grouping import site_examples
from fedthorn.core.data.load import Sites, read_own
from fedthorn.core.data.matching import Match
from fedthorn.core.data.named import load_named, prepared
from fedthorn.core.data.opening import open_raw
from fedthorn.core.data.overlap import unseen
from fedthorn.core.data.partition import group, partition
from fedthorn.core.data.preparation import preparation
from fedthorn.core.data.raw import Reading
from fedthorn.core.data.scaling import input_scaling, is_scaled_as, target_scaling
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import Rows
from fedthorn.core.errors import InputError
from fedthorn.core.log import log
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
    sites: Sites | None = None
    test_is_the_sites: bool = False
    """Whether the test set is split off from the sites' data, so that each has a part in it."""

    validation_is_reference: bool = False
    """Whether the validation set is taken out of the reference set."""
    group: str | None = None
    """The name of the column, array or attribute that says whose each example is."""
    left_out: int = 0
    """How many test examples are not scored, because the other sets have them or their groups."""
    earlier: Earlier | None = None
    """The run that the starting weights come from."""

    @property
    def site_names(self) -> list[str]:
        return self.sites.names if self.sites else []

    @property
    def schema(self) -> Schema:
        return self.test.schema

    @property
    def servers_sets(self) -> list[Examples]:
        """Those that the schema's scaling and counts are measured on."""
        return [one for one in (self.reference, self.public, self.test) if len(one)]

    def fingerprints(self, scenario: Scenario) -> dict[str, str]:
        """Of what each of the server's own sets holds, in whichever order."""
        names = ("test", "validation", "reference", "public") if scenario.data.name is None else ()
        digests = {name: np.sort(getattr(self, name).digests()).tobytes() for name in names}
        return {name: hashlib.sha256(one).hexdigest()[:16] for name, one in digests.items()}

    def changed(self, change: Callable[[Examples], Examples], *names: str) -> Splits:
        return replace(self, **{name: cast(Any, change(getattr(self, name))) for name in names})

    def shards(self, scenario: Scenario) -> list[Rows]:
        """Each client's positions in `train`, by client id."""
        clients = scenario.federation.clients
        if not len(self.train):
            raise Problems(("data.path", "must be given: the clients need data to train on"))
        if self.sites is None:
            units, strata = self.train.units(), self.schema.task.strata(self.train.labels)
            dealt = partition(strata[units.firsts], clients, scenario.data, scenario.seed)
            return [units.rows(share) for share in dealt]
        if clients != len(self.site_names):
            sites = f"the data has {len(self.site_names)} sites"
            raise Problems(("federation.clients", f"is {clients}, but {sites}"))
        return group(self.sites.of_row[self.train.rows], clients)

    def tests_by_site(self) -> list[Rows]:
        """Each site's positions in `test`, where that holds examples of theirs."""
        if not (self.sites and self.test_is_the_sites):
            return []
        return group(self.sites.of_row[self.test.rows], len(self.sites.names))


def load_splits(scenario: Scenario, stored: Schema | None = None) -> Splits:
    """`stored` is the schema of the run or the kit that this data must still fit."""
    data, earlier = scenario.data, Earlier.of(scenario.model, stored)
    if data.name is None:
        splits, schema = _own_splits(scenario, stored, earlier)
    else:
        fields = preparation(scenario, stored or (earlier.schema if earlier else None))
        train, test = (prepared(one, fields) for one in load_named(data.name, Path(data.dir)))
        splits = _cut(scenario, {"path": train, "test": test})
        schema = splits.schema
    if conflicts := list(schema.task.conflicts(scenario)):
        raise Problems(*conflicts)
    if stored is None:
        labels = np.concatenate([examples.labels for examples in splits.servers_sets])
        settled = data.model_copy(update={"positive": data.positive or schema.positive})
        facts = {
            name: [*map(rounded_count, fact)] if isinstance(fact, list) else fact
            for name, fact in schema.task.label_facts(labels, settled).items()
        }
        schema = schema.model_copy(update=facts | {"columns": profiled(splits.servers_sets)})
    elif stored.shape != schema.shape or not is_scaled_as(stored, schema.scaling):
        raise InputError("the server's data is no longer what the stored schema.json describes")
    final = stored or schema
    if earlier and (misfits := Match.of(earlier.schema, final).misfits()):
        raise earlier.refusal(*misfits)
    if earlier:
        _caution(earlier, scenario, splits)
    splits = replace(splits, earlier=earlier).changed(
        lambda one: replace(one, schema=final, labels=final.task.scaled(one.labels)),
        *("train", "test", "reference", "validation", "public"),
    )
    if scenario.select.needs_held_out_data and not len(splits.validation):
        splits = _with_validation_from_reference(splits, scenario)
    return splits.changed(
        lambda one: replace(one, augment=data.augment), "train", "reference", "public"
    )


def _own_splits(
    scenario: Scenario, stored: Schema | None, earlier: Earlier | None
) -> tuple[Splits, Schema]:
    """The sets, still unscaled, and the schema with its scaling."""
    read = read_own(scenario, stored, earlier)
    splits = replace(_cut(scenario, read.sets), sites=read.sites, group=read.group)
    splits = replace(splits, test_is_the_sites="test" not in read.sets)
    seen = {"training": splits.train, "reference": splits.reference, "public": splits.public}
    test = unseen(splits.test, "test", seen | {"validation": splits.validation})
    validation = unseen(splits.validation, "validation", seen)
    splits = replace(
        splits, test=test, validation=validation, left_out=len(splits.test) - len(test)
    )

    schema, own = splits.schema, splits.servers_sets
    if earlier and (unlike := [one for one in check_inputs(test, "this data") if one.other_unit]):
        raise earlier.refusal(*(f"was unlike {one.text}" for one in unlike))
    if stored and start_file(scenario.model):  # the scaling goes with the weights
        return splits, schema.model_copy(update=stored.scaling)
    scaling = target_scaling(schema, own)
    if scenario.data.standardise and not (test.source.as_given or schema.resizing):
        scaling |= input_scaling(schema, own)
    schema = schema.model_copy(update=scaling | preparation(scenario, stored or schema))
    if earlier:
        kept = earlier.schema.model_dump(include={"channels_last", "bound"})
        schema = schema.model_copy(update=kept | Match.of(earlier.schema, schema).scaling())
    return splits, schema


def _caution(earlier: Earlier, scenario: Scenario, splits: Splits) -> None:
    has = {"privacy": scenario.privacy.epsilon, "secure": scenario.secure.enabled}
    for section in (name for name in earlier.origin.protections if not has.get(name)):
        log.warning("the earlier run had [%s], and this scenario has none", section)
    could_choose = splits.schema.task.has_threshold and not scenario.select.threshold
    if could_choose and earlier.origin.threshold is not None:
        log.warning("the earlier run chose a threshold, and this scenario has no select.threshold")
    if scores_earlier_reference(scenario):
        log.warning(
            "the earlier run took its reference set from this test data. If its rule trained on "
            "that set, both models' scores are too good; give other data.test"
        )
    if splits.test_is_the_sites:
        log.warning(
            "the test set is cut from the training data. If the earlier run trained on any of it, "
            "both models' scores are too good; give data.test"
        )


def split_holdout(examples: Examples, scenario: Scenario, client: int) -> tuple[Examples, Examples]:
    """The examples that a client keeps back to evaluate on, and those that it trains on."""
    if not (count := int(scenario.held_out_share * len(examples))):
        return examples.subset(examples.rows[:0]), examples
    return examples.split(count, numpy_generator(scenario.seed, "holdout", client))


def load_site(scenario: Scenario, schema: Schema, client: int, location: str | None) -> Examples:
    """What a deployed client trains on: its own data, or its shard of a named data set."""

    if location is not None:
        raw = open_raw(location, Reading.under(schema, scenario.data))
        examples = site_examples(raw, schema, scenario.data)
        if scenario.held_out_share and schema.format > 1:
            (examples,) = with_clusters([examples])
        return replace(examples, augment=scenario.data.augment)
    if scenario.data.name is None:
        raise InputError("this federation trains on each site's own data: name yours with --data")
    splits = load_splits(scenario, schema)
    return splits.train.subset(splits.shards(scenario)[client])


def _with_validation_from_reference(splits: Splits, scenario: Scenario) -> Splits:
    """Half of each class, or all of the set under a rule that has no use for it."""
    reference, units = splits.reference, splits.reference.units()
    if len(units) < 2:
        cure = "give data.validation, data.validation_size or a reference set"
        raise Problems(("select", f"needs held-out data to choose on: {cure}"))
    shuffled = numpy_generator(scenario.secret_seed, "validation").permutation(len(units))
    strata = splits.schema.task.strata(reference.labels)[units.firsts]
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]
    users = [one.build() for one in (scenario.strategy, scenario.train.method) if one]
    in_use = scenario.model.local or any(getattr(one, "needs_reference", False) for one in users)
    kept, held_out = (order[::2], order[1::2]) if in_use else (order[:0], order)
    return replace(
        splits,
        reference=reference.subset(np.sort(units.rows(kept))),
        validation=reference.subset(np.sort(units.rows(held_out))),
        validation_is_reference=True,
    )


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
        count, units = len(pools["path"]), len(pools["path"].units())
        if units < 4:
            cure = ". See data.group, and data.keep" * (pools["path"].groups is not None)
            held = f"{units} {'examples' if units == count else 'groups'}"
            raise InputError(f"{data.path or data.sites} has only {held}; too few to split{cure}")
        size = min(count - 1, max(1, round(data.test_fraction * count)))
        pools["test"] = take("test", "path", None, size, scenario.seed)
    # A test file of the user's own stays whole, if there is anything else to take from.
    pool = "path" if data.name is None and {"path", "test"} <= given.keys() else "test"
    fitting = min(REFERENCE_SIZE, len(pools[pool]) // (3 if pool == "test" else 10))
    reference = take("reference", pool, data.reference_size, fitting, scenario.secret_seed)
    validation = take("validation", "path", data.validation_size, 0, scenario.seed)
    fitting = min(PUBLIC_SIZE, len(pools["path"]) // 5) * topology_of(scenario).has_public_set
    public = take("public", "path", data.public_size, fitting, scenario.seed)
    return Splits(pools["path"], pools["test"], reference, validation, public)
