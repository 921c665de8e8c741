"""A site's `--out`: its log, its receipts, its methods' state, and the final model."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import tomli_w
from filelock import BaseFileLock, FileLock, Timeout
from safetensors import SafetensorError

from fedthorn.client.deploy.owner import OtherRunError, Owner
from fedthorn.client.site import Site
from fedthorn.core.audit import receipts
from fedthorn.core.audit.chain import now
from fedthorn.core.checksums import file_sha256, shared_sha256, tensors_sha256
from fedthorn.core.errors import InputError
from fedthorn.core.files import append_line, make_private_folder, replace_file, require_room
from fedthorn.core.kits.kit import SCENARIO, SCHEMA, Kit
from fedthorn.core.log import Notify, log
from fedthorn.core.metrics import METRICS
from fedthorn.core.text import visible
from fedthorn.core.training.finetuning import save_adapter
from fedthorn.core.training.weight_files import tensors_in
from fedthorn.core.training.weights import Weights
from fedthorn.core.wire.notices import Notice, Result
from fedthorn.strategies.state import State, section, with_prefix

FORMAT = 3
"""That of the run folder, whose files `predict` reads."""
LOG = "client.log"
RECORDS = (LOG, receipts.FILE)
STATE = "client-state.safetensors"
"""What the site's methods keep between rounds, under the id of their run."""
_ROOM_BYTES = 16 << 10
"""Enough for a round's receipts and lines of the log, should each need a new block."""
_KEPT: dict[str, Any] = {
    "seed": True,
    "data": {"group", "group_pattern", "keep"},
    "model": {"name", "train", "lora"},
    "train": {"loss", "class_weights"},
}
"""The code that these keys name is built in, or the site's operator has named it."""


@dataclass
class SiteFolder:
    path: Path
    _kit: Kit
    _owner: Owner
    _lock: BaseFileLock
    _log_bytes: int
    """The log's size when the folder was opened."""

    @classmethod
    def open(cls, path: Path, kit: Kit) -> Self:
        """A new or empty folder, or that of this site's earlier start."""
        if any(path.glob("[!.]*")) and not (path / LOG).exists():
            raise InputError(f"{path} holds other files; choose a new folder with --out")
        make_private_folder(path)
        lock = FileLock(path / ".lock", timeout=0)
        try:
            lock.acquire()
            for name in RECORDS:
                (path / name).touch(0o600)
            return cls(path, kit, Owner(path, kit), lock, (path / LOG).stat().st_size)
        except Timeout:
            raise InputError(
                f"another client is running in {path}; stop it, or choose a new folder with --out"
            ) from None
        except OSError as error:
            raise InputError(f"cannot write to {path}: {error.strerror}") from None
        except InputError:
            lock.release()
            raise

    def enter_run(self, run_id: str) -> State:
        """What the site's methods have kept in that run."""
        self._owner.check_run(run_id)
        file = self.path / STATE
        try:
            kept = safetensors.torch.load(file.read_bytes()) if file.exists() else {}
        except (SafetensorError, OSError) as error:
            cure = "restore it from a copy, or delete it to start that state anew"
            raise InputError(f"cannot read {file} ({error}); {cure}") from None
        return section(run_id, kept)

    def enter_round(self, server_round: int) -> None:
        """Stops a site that could not keep its receipt, before it spends anything."""
        self._owner.check_round(server_round)
        require_room(self.path, _ROOM_BYTES)

    def keep_state(self, state: State) -> None:
        copies = {name: one.contiguous().clone() for name, one in state.items()}  # none may share
        kept = with_prefix(self._owner.ours.run, copies)
        replace_file(self.path / STATE, safetensors.torch.save(kept))

    def log(self, line: str) -> None:
        append_line(self.path / LOG, f"{now()} {visible(line)}".encode())

    def also_logged(self, notify: Notify) -> Notify:
        def both(line: str) -> None:
            notify(line)
            self.log(line)

        return both

    @property
    def has_model(self) -> bool:
        return (self.path / "summary.json").exists()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Warnings go into the log too, and so does the error that ends the client."""
        handler = logging.Handler()
        handler.emit = lambda record: self.log(record.getMessage())  # type: ignore[method-assign]
        log.addHandler(handler)
        try:
            yield
        except Exception as error:
            with suppress(OSError):
                if isinstance(error, OtherRunError) and not self._owner.has_worked:
                    os.truncate(self.path / LOG, self._log_bytes)  # this start was another run's
                else:
                    self.log(f"ended: {error}")
            raise
        finally:
            self._lock.release()
            log.removeHandler(handler)

    def save(self, site: Site, weights: Weights, notice: Notice, result: Result) -> None:
        """Of all that the server or the kit says, only numbers and checked names are kept."""
        learner, scenario = site.learner, site.scenario
        learner.write(weights)
        if shared_sha256(state := tensors_in(learner.model.state_dict())) != result.model_sha256:
            raise InputError("the final model's tensors do not have the hash that came with them")
        values = scenario.model_dump(include=_KEPT, exclude_none=True)
        values["select"] = {"metric": result.metric if result.metric in METRICS else "auto"}
        summary: dict[str, Any] = {
            "format": FORMAT,
            "rounds": notice.round,
            "loss": None,
            "head": notice.head,
        }
        summary |= {"model_sha256": tensors_sha256(state), "threshold": result.threshold}
        summary |= notice.own.model_dump()
        if spent := site.training.claims():
            summary["privacy"] = spent
        replace_file(self.path / SCENARIO, tomli_w.dumps(values))
        replace_file(self.path / SCHEMA, self._kit.schema().model_dump_json(indent=2))
        file, content = self.path / "model.safetensors", safetensors.torch.save(state)
        if file.exists() and file.read_bytes() != content:  # from an earlier end of a run
            file.replace(file.with_stem(f"model-{file_sha256(file)[:8]}"))
        replace_file(file, content)
        save_adapter(learner.model, self.path / "adapter")
        replace_file(self.path / "summary.json", json.dumps(summary, indent=2) + "\n")
