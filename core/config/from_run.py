"""`model.from_run`: the keys that an earlier run passes on, and the file with its model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedthorn.core.config.data import OWN_DATA_KEYS
from fedthorn.core.config.keys import flatten
from fedthorn.core.config.scenario import ALONE, Scenario
from fedthorn.core.config.sections import ModelSettings
from fedthorn.core.config.settings import Problems
from fedthorn.core.config.stored import stored_values
from fedthorn.core.files import LOCAL_COPIES

FROM_RUN = "model.from_run"
_OF_READING = {
    *("label", "event", "text", "prompt", "max_tokens", "task", "categories", "ignore", "keep"),
    *("group", "group_pattern", "sheet", "day_first", "fill_missing", "drop_unlabelled"),
    *("standardise", "pixel_bits", "image_size", "augment"),
}
_FINE_TUNING = {"model.train", "model.lora"}


def keys_passed_on(given: Mapping[str, Any]) -> dict[str, Any]:
    """The earlier run's model and loss, and how it read its data. That data, if none is given."""
    if not isinstance(folder := given.get(FROM_RUN), str):
        return {}
    old = _settings_of(Path(folder))
    keys = {key for key in old if key.startswith("model.")} - {FROM_RUN, "model.weights"}
    keys |= {"train.loss", *(f"data.{key}" for key in _OF_READING)}
    if not any(f"data.{key}" in given for key in ("name", *OWN_DATA_KEYS)):
        keys |= {key for key in old if key.startswith("data.")} - {"data.classes", "data.positive"}
        keys.add("seed")  # which cuts off the test set
    if "data.path" in given and "data.partition" not in given:
        keys.add("data.split_by")
    if old.get("data.task") in ("multi-label", "segmentation"):  # there they say how to read labels
        keys.add("data.classes")
    if _FINE_TUNING & given.keys():
        keys -= _FINE_TUNING
    return {key: old[key] for key in keys & old.keys()}


def start_file(model: ModelSettings) -> Path | None:
    """That of the starting weights. Of FedTA's models, the student is the one that sites train."""
    if model.from_run is None:
        return Path(model.weights) if model.weights else None
    student = Path(model.from_run, "student.safetensors")
    is_there = LOCAL_COPIES.get(student, student).exists()
    return student if is_there else student.with_stem("model")


def scores_earlier_reference(scenario: Scenario) -> bool:
    """Whether the earlier run cut its reference set from the same test data, but not alike."""
    if scenario.model.from_run is None:
        return False

    def seed_of_cut(values: Mapping[str, Any]) -> object:
        has_other_pool = values.keys() & {"data.reference", "data.path", "data.sites"}
        stays_whole = has_other_pool or values.get("data.reference_size") == 0
        return None if stays_whole else values.get("server_seed", values.get("seed"))

    old = _settings_of(Path(scenario.model.from_run))
    now = flatten(scenario.model_dump(exclude_none=True))
    same_data = all(old.get(key) == now.get(key) for key in ("data.name", "data.test"))
    return same_data and seed_of_cut(old) not in (None, seed_of_cut(now))


def _settings_of(folder: Path) -> dict[str, Any]:
    def lacks(name: str) -> bool:
        return not (folder / name).is_file()

    try:
        if lacks("scenario.toml") or lacks("schema.json"):
            raise Problems((FROM_RUN, f"{folder} holds no run; name the --out of a finished one"))
        if lacks("summary.json"):
            raise Problems((FROM_RUN, f"{folder} has not finished; finish it with --resume"))
    except OSError as error:
        raise Problems((FROM_RUN, f"cannot read {folder}: {error.strerror}")) from None
    if (values := stored_values(folder / "scenario.toml")).get("strategy.name") == ALONE:
        raise Problems((FROM_RUN, f"{folder} holds a model for each site, and no federated one"))
    return values
