"""The folder that holds one run: its scenario, its rounds, its checkpoint and its results."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from fedthorn.core.audit.receipts import refuse_site_folder
from fedthorn.core.config.keys import flatten, holds_code, nest
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.stored import dump_scenario, stored_values
from fedthorn.core.config.validation import parse_scenario
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.files import (
    append_to_file,
    make_private_folder,
    parse_json,
    read_file,
    read_json,
    replace_file,
)
from fedthorn.core.status.watcher import FILE as STATUS_FILE
from fedthorn.core.training.site_scores import SiteScores
from fedthorn.server.checkpoint import FORMAT, Checkpoint, check_format
from fedthorn.server.records import ROUND_LINE, Record, Roster, RoundRecord, Samples, SummaryKeys

if TYPE_CHECKING:
    from torch import Tensor

_BY_SITE = TypeAdapter(dict[int, SiteScores])


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.scenario_file = path / "scenario.toml"
        self.schema_file = path / "schema.json"
        self.roster_file = path / "clients.json"
        self.rounds_file = path / "rounds.jsonl"
        self.summary_file = path / "summary.json"
        self.checkpoint_file = path / "checkpoint.safetensors"
        self.samples_file = path / "bootstrap.json"
        self.sites_file = path / "sites.json"
        self.audit_file = path / "audit.jsonl"
        self._history = hashlib.sha256()

    def model_file(self, name: str = "model") -> Path:
        return self.path / f"{name}.safetensors"

    def adapter_folder(self, name: str = "model") -> Path:
        return self.path / ("adapter" if name == "model" else f"{name}-adapter")

    def check(self, resume: bool) -> None:
        """Refuse early, before data is loaded or anything is started."""
        files = [self.scenario_file, self.rounds_file, self.summary_file, self.model_file()]
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; --out takes a folder")
        refuse_site_folder(self.path, "choose another folder with --out")
        taken = [file for file in [*files, self.checkpoint_file, self.audit_file] if file.exists()]
        if taken and not (resume and self.scenario_file in taken):
            raise InputError(
                f"{self.path} already holds {taken[0].name}; "
                "go on with that run by --resume, or choose another folder with --out"
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep a second process from writing the same run."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"another process is running in {self.path}") from None
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from None
        try:
            yield
        finally:
            lock.release()

    def begin(
        self,
        scenario: Scenario,
        schema: Schema,
        arrays: Mapping[str, Tensor],
    ) -> Checkpoint | None:
        """Start the run, or find where it stopped."""
        checkpoint = None
        if self.scenario_file.exists():
            if self.schema() != schema:
                raise InputError(f"the data is no longer what {self.schema_file} describes")
            if self.checkpoint_file.exists():
                checkpoint = Checkpoint.read(self.checkpoint_file)
        if checkpoint and _shapes(checkpoint.arrays) != _shapes(arrays):
            raise InputError(f"the model is no longer the one that {self.checkpoint_file} holds")
        if checkpoint is None and (self._lines() or self.summary_file.exists()):
            raise InputError(f"{self.checkpoint_file} is missing, so this run cannot go on")
        done = checkpoint.record.round if checkpoint else 0
        if done > scenario.rounds:
            raise InputError(f"rounds is {scenario.rounds}, but {self.path} has finished {done}")
        # A crash may have come between the checkpoint and its line, or in the middle of that line.
        lines = self._lines_before(checkpoint) + checkpoint.line if checkpoint else b""
        self._history = hashlib.sha256(lines)

        if scenario.server_seed is not None:
            make_private_folder(self.path)
        if done < scenario.rounds:
            self.summary_file.unlink(missing_ok=True)  # only a finished run has one
        replace_file(self.schema_file, schema.model_dump_json(indent=2))
        replace_file(self.scenario_file, dump_scenario(scenario))
        replace_file(self.rounds_file, lines)
        return checkpoint

    def finish_round(self, record: RoundRecord, parts: Mapping[str, Mapping[str, Tensor]]) -> None:
        checkpoint = Checkpoint(record.line(), record, **parts, history=self._history.hexdigest())
        replace_file(self.checkpoint_file, checkpoint.to_bytes())
        append_to_file(self.rounds_file, checkpoint.line)
        self._history.update(checkpoint.line)

    def rounds(self) -> list[RoundRecord]:
        """The finished rounds. A line that is still being written is left out."""
        return self._parsed(self._lines())

    def records(self) -> list[Record]:
        """The same lines as plain JSON."""
        self.rounds()  # refuses a damaged file
        return list(map(json.loads, self._lines()))

    def write_summary(self, summary: Record) -> None:
        replace_file(self.summary_file, json.dumps({"format": FORMAT} | summary, indent=2) + "\n")

    def summary(self) -> Record:
        if not (summary := self.summary_if_any()):
            raise InputError(f"{self.path} holds no finished run")
        return summary

    def summary_if_any(self) -> Record:
        """Empty unless the run has finished."""
        if not self.summary_file.exists():
            return {}
        summary = read_json(self.summary_file, SummaryKeys)
        check_format(summary.format, self.path)
        return summary.model_dump()

    def check_rounds(self, found: int, expected: int) -> None:
        if found < expected:
            raise InputError(f"{self.rounds_file} is damaged: it has {found} of {expected} rounds")

    def write_samples(self, samples: Samples) -> None:
        replace_file(self.samples_file, samples.model_dump_json() + "\n")

    def samples(self) -> Samples | None:
        """Only a finished run has them, and none of format 1."""
        has_them = self.samples_file.exists() and self.summary_file.exists()
        return read_json(self.samples_file, Samples) if has_them else None

    def write_site_scores(self, sites: Mapping[int, SiteScores]) -> None:
        if sites:
            replace_file(self.sites_file, _BY_SITE.dump_json(dict(sites)) + b"\n")

    def site_scores(self) -> dict[int, SiteScores]:
        """Only a finished simulation has them, if its sites hold out data or keep a model."""
        has_them = self.sites_file.exists() and self.summary_file.exists()
        return read_json(self.sites_file, dict[int, SiteScores]) if has_them else {}

    def write_roster(self, roster: Roster) -> None:
        replace_file(self.roster_file, roster.model_dump_json() + "\n")

    def roster(self) -> Roster:
        return read_json(self.roster_file, Roster)

    def check_model(self, signature: str) -> None:
        """Frozen weights are in no checkpoint, and a hub or a user may have changed them since."""
        if self._has_rounds and (before := self.roster().model) not in (None, signature):
            raise InputError(
                f"the model is no longer the one that {self.path} was begun with: "
                f"it had {before}, and now has {signature}"
            )

    def started_from(self) -> str | None:
        return self.roster().start if self._has_rounds else None

    def check_start(self, sha256: str | None) -> None:
        """The run is compared with that model, and has any frozen layers from it."""
        if (before := self.started_from()) not in (None, sha256):
            raise InputError(
                f"{self.path} was begun from the model with sha256 {before!s:.16}, which is no "
                "longer the one that is named; put that run back, or set model.from_run to it"
            )

    def check_data(self, fingerprints: Mapping[str, str]) -> None:
        """Its figures, and the best model so far, hold only for the data that it was begun with."""
        before = self.roster().data if self._has_rounds else {}
        if changed := [name for name in before if before[name] != fingerprints.get(name)]:
            raise InputError(
                f"the {' and '.join(changed)} data is no longer what {self.path} was begun with; "
                "put it back, or begin a new run in another folder"
            )

    def files(self) -> dict[str, bytes]:
        found = [*self.path.glob("[!.]*"), *self.path.glob("*adapter/*"), self.path / STATUS_FILE]
        return {str(one.relative_to(self.path)): one.read_bytes() for one in found if one.is_file()}

    def audited_files(self) -> list[Path]:
        """What the audit log vouches for. The report is only a view of these."""
        own = [self.scenario_file, self.schema_file, self.roster_file, self.rounds_file]
        own += [self.summary_file, self.samples_file]
        return sorted([*own, *self.path.glob("*.safetensors"), *self.path.glob("*adapter/*")])

    def restore(self, files: Mapping[str, bytes]) -> None:
        if b"server_seed" in files.get(self.scenario_file.name, b""):
            make_private_folder(self.path)
        self.path.mkdir(parents=True, exist_ok=True)
        # The summary marks a run as finished, so it comes last.
        for name in sorted(files, key=lambda name: name == self.summary_file.name):
            (self.path / name).parent.mkdir(exist_ok=True)
            replace_file(self.path / name, files[name])

    def schema(self) -> Schema:
        return read_json(self.schema_file, Schema)

    def stored_schema(self) -> Schema | None:
        """That of the run that was begun here, if any was."""
        return self.schema() if self.scenario_file.exists() else None

    def check_same(self, scenario: Scenario, may_change: Collection[str]) -> None:
        """Refuses to go on with a run under another scenario than it was begun with."""
        if not self.scenario_file.exists():
            return
        before = stored_values(self.scenario_file)
        now = flatten(scenario.model_dump(exclude_none=True))
        # A key that is newer than the run stood at its default there. So did a rule's or an
        # attack's, whose code is loaded to learn that only if it is to run anyway.
        if all(now.get(key) == name for key, name in before.items() if holds_code(key)):
            with suppress(InputError):
                before = flatten(parse_scenario(nest(before)).model_dump(exclude_none=True))
        defaults = flatten(Scenario().model_dump(exclude_none=True))
        before = {key: value for key, value in defaults.items() if key in now} | before
        unset = "its default"
        changes = [
            f"  {key}: is another secret; give the kit that began this run"
            if key == "server_seed"
            else f"  {key}: was {before.get(key, unset)!r}, is now {now.get(key, unset)!r}"
            for key in sorted(before | now)
            if before.get(key) != now.get(key) and key not in may_change
        ]
        if changes:
            raise InputError("\n".join([f"{self.path} holds a run of another scenario:", *changes]))

    @property
    def _has_rounds(self) -> bool:
        return self.roster_file.exists() and self.checkpoint_file.exists()

    def _lines(self) -> list[bytes]:
        content = read_file(self.rounds_file) if self.rounds_file.exists() else b""
        return [line + b"\n" for line in content.split(b"\n")[:-1]]

    def _parsed(self, lines: list[bytes]) -> list[RoundRecord]:
        records = [parse_json(line, ROUND_LINE, str(self.rounds_file)) for line in lines]
        for number, record in enumerate(records, start=1):
            if record.round != number:
                raise InputError(f"{self.rounds_file} is damaged: round {number} is missing")
        return records

    def _lines_before(self, checkpoint: Checkpoint) -> bytes:
        count = checkpoint.record.round - 1
        lines = self._lines()[:count]
        self.check_rounds(len(self._parsed(lines)), count)
        content = b"".join(lines)
        if checkpoint.history not in (None, hashlib.sha256(content).hexdigest()):
            raise InputError(f"{self.rounds_file} is damaged: its checksum does not match")
        return content


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, object]:
    return {name: tensor.shape for name, tensor in tensors.items()}
