"""The folder that holds one run: its scenario, its rounds, its checkpoint and its results."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.files import replace_file
from fedthorn.core.reasons import ABSENT, FLAGGED
from fedthorn.core.scenario import Scenario
from fedthorn.core.scenario_file import dump_scenario, flatten, read_toml

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
"""Of the folder as a whole. It stands in the checkpoint and in the summary."""

Record = dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    record: Record
    """The last finished round's line of `rounds.jsonl`."""
    arrays: Mapping[str, Tensor]
    state: Mapping[str, Tensor]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.scenario_file = path / "scenario.toml"
        self.schema_file = path / "schema.json"
        self.roster_file = path / "clients.json"
        self.rounds_file = path / "rounds.jsonl"
        self.summary_file = path / "summary.json"
        self.checkpoint_file = path / "checkpoint.safetensors"

    def model_file(self, name: str = "model") -> Path:
        return self.path / f"{name}.safetensors"

    def check(self, resume: bool) -> None:
        """Refuse early, before data is loaded or anything is started."""
        files = [self.scenario_file, self.rounds_file, self.summary_file, self.model_file()]
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; --out takes a folder")
        taken = [file for file in [*files, self.checkpoint_file] if file.exists()]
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
        may_change: Collection[str],
    ) -> Checkpoint | None:
        """Start the run, or find where it stopped."""
        checkpoint = None
        if self.scenario_file.exists():
            self._check_same(scenario, schema, may_change)
            checkpoint = self._load_checkpoint()
        if checkpoint and _shapes(checkpoint.arrays) != _shapes(arrays):
            raise InputError(f"the model is no longer the one that {self.checkpoint_file} holds")
        if checkpoint is None and self.records():
            raise InputError(f"{self.checkpoint_file} is missing, so this run cannot go on")
        done = checkpoint.record["round"] if checkpoint else 0
        if done > scenario.rounds:
            raise InputError(f"rounds is {scenario.rounds}, but {self.path} has finished {done}")
        if done < scenario.rounds:
            self.summary_file.unlink(missing_ok=True)  # only a finished run has one
        replace_file(self.schema_file, schema.model_dump_json(indent=2))
        replace_file(self.scenario_file, dump_scenario(scenario))
        # A crash may have come between the checkpoint and its line, or in the middle of that line.
        records = [r for r in self.records() if r["round"] < done]
        records += [checkpoint.record] if checkpoint else []
        replace_file(self.rounds_file, "".join(map(_line, records)))
        return checkpoint

    def finish_round(self, checkpoint: Checkpoint) -> None:
        from safetensors.torch import save

        tensors = {
            f"{part}/{name}": tensor.clone().contiguous()
            for part, held in [("arrays", checkpoint.arrays), ("state", checkpoint.state)]
            for name, tensor in held.items()
        }
        line = _line(checkpoint.record)
        replace_file(self.checkpoint_file, save(tensors, {"format": str(FORMAT), "record": line}))
        with self.rounds_file.open("a", encoding="utf-8") as file:
            file.write(line)

    def records(self) -> list[Record]:
        """The finished rounds. A line that is still being written is left out."""
        if not self.rounds_file.exists():
            return []
        *lines, _ = self.rounds_file.read_bytes().split(b"\n")
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise InputError(f"{self.rounds_file} is damaged: {error}") from None

    def write_summary(self, summary: Record) -> None:
        replace_file(self.summary_file, json.dumps({"format": FORMAT} | summary, indent=2) + "\n")

    def summary(self) -> Record:
        try:
            summary: Record = json.loads(self.summary_file.read_bytes())
        except FileNotFoundError:
            raise InputError(f"{self.path} holds no finished run") from None
        except ValueError as error:
            raise InputError(f"{self.summary_file} is damaged: {error}") from None
        self._check_format(summary["format"])
        return summary

    def finished(self, rounds: int) -> bool:
        return self.summary_file.exists() and self.summary()["rounds"] == rounds

    def write_roster(self, roster: Record) -> None:
        replace_file(self.roster_file, json.dumps(roster) + "\n")

    def roster(self) -> Record:
        """`simulated`, the clients' `names`, and in a simulation their counts of `labels`."""
        roster: Record = json.loads(self.roster_file.read_bytes())
        return roster

    def files(self) -> dict[str, bytes]:
        return {file.name: file.read_bytes() for file in self.path.glob("[!.]*") if file.is_file()}

    def restore(self, files: Mapping[str, bytes]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        # The summary marks a run as finished, so it comes last.
        for name in sorted(files, key=lambda name: name == self.summary_file.name):
            replace_file(self.path / name, files[name])

    def schema(self) -> Schema:
        return Schema.model_validate_json(self.schema_file.read_bytes())

    def _check_same(self, scenario: Scenario, schema: Schema, may_change: Collection[str]) -> None:
        before = flatten(read_toml(self.scenario_file))
        now = flatten(scenario.model_dump(exclude_none=True))
        # A key that is newer than the run stood at its default there.
        defaults = flatten(Scenario().model_dump(exclude_none=True))
        before = {key: value for key, value in defaults.items() if key in now} | before
        changes = [
            f"  {key}: was {before.get(key)!r}, is now {now.get(key)!r}"
            for key in sorted(before | now)
            if before.get(key) != now.get(key) and key not in may_change
        ]
        if changes:
            raise InputError("\n".join([f"{self.path} holds a run of another scenario:", *changes]))
        if self.schema() != schema:
            raise InputError(f"the data is no longer what {self.schema_file} describes")

    def _load_checkpoint(self) -> Checkpoint | None:
        from safetensors import SafetensorError, safe_open

        if not self.checkpoint_file.exists():
            return None
        parts: dict[str, dict[str, Tensor]] = {"arrays": {}, "state": {}}
        try:
            with safe_open(self.checkpoint_file, "pt") as file:
                metadata = file.metadata() or {}
                self._check_format(int(metadata["format"]))
                for key in file.keys():  # noqa: SIM118 (it is no mapping)
                    part, _, name = key.partition("/")
                    parts[part][name] = file.get_tensor(key).clone()
        except (SafetensorError, KeyError) as error:
            raise InputError(f"{self.checkpoint_file} is damaged: {error}") from None
        return Checkpoint(json.loads(metadata["record"]), **parts)

    def _check_format(self, found: int) -> None:
        if found > FORMAT:
            raise InputError(f"{self.path} has format {found}, from a newer FedThorn; upgrade")


def flagged_in(rounds: Iterable[Iterable[Record]]) -> list[int]:
    """The clients that a rule holds to be bad, or else that were refused more often than not."""
    balance: Counter[int] = Counter()
    standings: dict[int, str] = {}
    for clients in rounds:
        for client in clients:
            if client.get("standing"):
                standings[client["id"]] = client["standing"]
            if client["reason"] not in ABSENT:
                balance[client["id"]] += 1 if client["reason"] else -1
    standings = {client: FLAGGED for client, excess in balance.items() if excess > 0} | standings
    return sorted(client for client, standing in standings.items() if standing == FLAGGED)


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, object]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def _line(record: Record) -> str:
    return json.dumps(record, allow_nan=False) + "\n"
