"""The defaults that follow from a scenario's data and model, by whichever way it was given."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedthorn.core.config.catalog import is_pretrained
from fedthorn.core.config.data import OWN_DATA_KEYS, DataSettings
from fedthorn.core.config.from_run import keys_passed_on
from fedthorn.core.config.keys import nest
from fedthorn.core.config.objects import cached_for_call
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.settings import Problems
from fedthorn.core.config.sites import find_sites
from fedthorn.core.config.topology import topology_of
from fedthorn.core.errors import InputError

if TYPE_CHECKING:
    from fedthorn.core.data.splits import Splits

OWN_DATA = {"rounds": 50, "evaluate_every": 5, "data.partition": "iid"}
EXAMPLES_PER_CLIENT = 100
FEWEST_CLIENTS, MOST_CLIENTS = 2, 10


def with_defaults(flat: Mapping[str, Any]) -> dict[str, Any]:
    flat = keys_passed_on(flat) | dict(flat)
    defaults: dict[str, Any] = {"data.dir": str(Path(DataSettings().dir).resolve())}
    if has_own_data(flat):
        defaults |= OWN_DATA | ({} if "federation.clients" in flat else _clients(flat))
    return defaults | _of_model(flat) | dict(flat)


def sized(scenario: Scenario, splits: "Splits") -> Scenario:
    """With the defaults that are known only once the data is cut: the sizes of sets and models."""
    cut = [name for name in ("reference", "public") if getattr(scenario.data, name) is None]
    sizes = {f"{name}_size": len(getattr(splits, name)) for name in cut}
    if "reference_size" in sizes and splits.validation_is_reference:
        sizes["reference_size"] = len(splits.reference) + len(splits.validation)
    topology, schema = topology_of(scenario.with_section("data", **sizes)), splits.schema
    return topology.with_models(images=schema.kind == "image", masks=bool(schema.mask_shape))


def has_own_data(keys: Collection[str]) -> bool:
    return any(f"data.{key}" in keys for key in OWN_DATA_KEYS)


def _of_model(flat: Mapping[str, Any]) -> dict[str, Any]:
    """What suits masks and pretrained models, which the plain defaults would not train."""
    if flat.get("data.task") == "segmentation" and "model.name" not in flat:
        return {"model.name": "unet"}
    chose_sgd = flat.get("train.optimizer") == "sgd" or "train.momentum" in flat
    if chose_sgd or not is_pretrained(str(flat.get("model.name"))):
        return {}
    in_part = flat.get("model.lora") or flat.get("model.train") == "head"
    return {"train.optimizer": "adamw", "train.lr": 2e-3 if in_part else 5e-5}


def _clients(flat: Mapping[str, Any]) -> dict[str, int]:
    """One for each site, or as many as the data can feed."""
    try:
        data = DataSettings.parse(nest({k: v for k, v in flat.items() if k[:5] == "data."})["data"])
    except Problems:
        return {}  # they are named with all the others
    if data.sites:
        return {"federation.clients": len(find_sites(data.sites))}
    count = MOST_CLIENTS
    with suppress(InputError):  # so is this, when the data is read
        count = _fed_by(data.path, data.model_dump_json(exclude_none=True)) if data.path else count
    asked = [flat.get(f"federation.{key}") for key in ("per_round", "assistants")]
    needed = [] if data.split_by else [one for one in asked if isinstance(one, int)]
    return {"federation.clients": max([count, *needed])}


@cached_for_call  # a comparison asks for every run
def _fed_by(location: str, settings: str) -> int:
    # These import torch, which a mistake in a scenario should not wait for.
    from fedthorn.core.data.cells import vocabulary
    from fedthorn.core.data.opening import open_raw
    from fedthorn.core.data.raw import Reading

    data = DataSettings.model_validate_json(settings)
    raw = open_raw(location, Reading.of(data))
    if data.split_by and raw.file:
        return len(vocabulary([raw.file.column(data.split_by)], "the file"))
    return max(FEWEST_CLIENTS, min(MOST_CLIENTS, len(raw.row_names()) // EXAMPLES_PER_CLIENT))
