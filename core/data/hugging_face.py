"""Hugging Face Datasets, at hand or as `save_to_disk` wrote them. Both are Arrow tables."""

import json
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, Field

from fedthorn.core.errors import InputError
from fedthorn.core.files import read_json
from fedthorn.core.text import list_names

SPLIT_NAMES = {"train": "train", "test": "test", "validation": "val", "valid": "val", "val": "val"}


class _Shard(BaseModel):
    filename: str


class _State(BaseModel):
    shards: list[_Shard] = Field(alias="_data_files")


def splits_of(data: Any) -> dict[str, Any]:
    """Those of a `DatasetDict` or of its folder, with `val` for any name of the validation set."""
    if isinstance(data, Path) and (data / "dataset_dict.json").is_file():
        found = {one.name: one for one in sorted(data.iterdir()) if is_saved(one)}
    else:
        found = data if _is_a("DatasetDict", data) else {}
    return {SPLIT_NAMES.get(name, name): one for name, one in found.items()}


def chosen_split(data: Any, split: str, origin: str) -> Any:
    """Data without splits is returned as it is."""
    if len(splits := splits_of(data)) > 1 and split not in splits:
        raise InputError(f"{origin} has the splits {list_names([*splits])}; give one of them")
    return splits.get(split, next(iter(splits.values()), data))


def is_saved(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def saved_table(folder: Path) -> pa.Table:
    files = [folder / shard.filename for shard in read_json(folder / "state.json", _State).shards]
    try:
        return pa.concat_tables(pa.ipc.open_stream(str(file)).read_all() for file in files)
    except pa.ArrowException as error:
        raise InputError(f"cannot read {folder}: {error}") from None


def table_of(data: Any) -> pa.Table | None:
    """None for other objects, and for a Dataset whose examples are a model's inputs already."""
    if not _is_a("Dataset", data) or data.format["type"] == "custom":
        return None
    table = data.with_format("arrow", columns=data.format["columns"])[:]
    features = [data.features[name] for name in table.column_names]
    is_raw = any(_is_a("Image", one) or "string" in getattr(one, "dtype", "") for one in features)
    return table if is_raw or all(_is_a("Value ClassLabel", one) for one in features) else None


def with_class_names(table: pa.Table, known: Mapping[str, Collection[str]]) -> pa.Table:
    """Each `ClassLabel` by its name, unless the federation is `known` to use its number."""
    described = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    for column, feature in described.get("info", {}).get("features", {}).items():
        names: Sequence[str] = feature.get("names", []) if isinstance(feature, dict) else []
        place, used = table.schema.get_field_index(column), {*known.get(column, names)}
        numbered = used <= {*map(str, range(len(names)))} and not (used and used <= {*names})
        if place >= 0 and not numbered and pa.types.is_integer(table[place].type):
            places = pc.index_in(table[place], pa.array(range(len(names))))  # -1 is no label
            table = table.set_column(place, column, pa.array(names, pa.string()).take(places))
    return table


def _is_a(classes: str, data: Any) -> bool:
    """Whoever has such an object has imported the library, which FedThorn does not need."""
    library = sys.modules.get("datasets")
    return any(isinstance(data, getattr(library, name, ())) for name in classes.split())
