"""The run that made a scenario's starting weights. They mean nothing without its schema."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, TypeAdapter
from safetensors import SafetensorError, safe_open

from fedthorn.core.config.from_run import FROM_RUN, start_file
from fedthorn.core.config.sections import ModelSettings
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.schema import Schema
from fedthorn.core.files import LOCAL_COPIES, parse_json, read_json

SCHEMA_KEY, ORIGIN_KEY = "fedthorn.schema", "fedthorn.origin"
SCHEMA, SUMMARY = "schema.json", "summary.json"


class Origin(BaseModel):
    """What a run's summary says of one of its models."""

    run: str
    model_sha256: str | None = None
    threshold: float | None = None
    protections: list[str] = []
    """Which of `[privacy]` and `[secure]` it had."""


class _Summary(BaseModel):
    model_sha256: str
    threshold: float | None = None
    models: dict[str, dict[str, Any]] = {}
    privacy: object = None
    secure: object = None


@dataclass(frozen=True)
class Earlier:
    key: str
    """The scenario's key that names it."""
    file: Path
    schema: Schema
    origin: Origin

    @classmethod
    def of(cls, model: ModelSettings, schema: Schema | None) -> Self | None:
        """There is none unless a run made the weights. `schema` is that of the run at hand."""
        if (file := start_file(model)) is None:
            return None
        if schema and schema.format == 1 and not model.from_run:
            return None  # the release that began it took any weights as they were
        key, local = FROM_RUN if model.from_run else "model.weights", LOCAL_COPIES.get(file, file)
        try:
            with safe_open(local, "np") as opened:
                metadata = opened.metadata() or {}
        except (OSError, SafetensorError) as error:
            if model.from_run:
                raise Problems((key, f"cannot read {file}: {error}")) from None
            return None  # loading them says what is wrong, if anything is
        if SCHEMA_KEY in metadata:
            own = parse_json(metadata[SCHEMA_KEY], TypeAdapter(Schema), str(file))
        elif all(local.with_name(name).exists() for name in (SCHEMA, SUMMARY)):
            own = read_json(local.with_name(SCHEMA), Schema)
        else:
            return None
        if ORIGIN_KEY in metadata:
            origin = parse_json(metadata[ORIGIN_KEY], TypeAdapter(Origin), str(file))
            return cls(key, file, own, origin)
        return cls(key, file, own, _origin_of(local))

    @property
    def metadata(self) -> dict[str, str]:
        """For a copy of its file that needs no folder."""
        return as_metadata(self.schema) | {ORIGIN_KEY: self.origin.model_dump_json()}

    def refusal(self, *facts: str) -> Problems:
        return Problems(*((self.key, f"the earlier run {fact}") for fact in facts))


def as_metadata(schema: Schema) -> dict[str, str]:
    """For a model's file, so that it keeps its meaning when it is copied from its folder."""
    extremes = {"columns": {"__all__": {"profile"}}} if schema.format == 1 else None
    return {SCHEMA_KEY: schema.model_dump_json(exclude=extremes)}


def start_files(model: ModelSettings) -> list[Path]:
    """All that is read to build the starting model."""
    if (file := start_file(model)) is None:
        return []
    return [file, *filter(Path.exists, map(file.with_name, (SCHEMA, SUMMARY)))]


def _origin_of(file: Path) -> Origin:
    beside = file.with_name(SUMMARY)
    summary = read_json(beside, _Summary) if beside.exists() else None
    if summary is None or file.stem not in ("model", *summary.models):
        return Origin(run=file.name)
    figures = summary.models.get(file.stem) or summary.model_dump()
    protections = [name for name in ("privacy", "secure") if getattr(summary, name)]
    return Origin.model_validate(figures | {"run": file.parent.name, "protections": protections})
