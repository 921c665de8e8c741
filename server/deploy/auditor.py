"""Following a deployed run: it goes into the audit log, and the sites hear their part of it."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from importlib.metadata import version

from flwr.app import Message

from fedthorn.core.audit import chain
from fedthorn.core.audit.run_id import run_id_of
from fedthorn.core.checksums import file_sha256, shared_sha256, tensors_sha256
from fedthorn.core.config.keys import flatten
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.training.weight_files import read_weights_file
from fedthorn.core.transport.grid import LinkGrid
from fedthorn.core.wire.messages import to_record, upload_sha256
from fedthorn.core.wire.notices import Result, device_uploads_in
from fedthorn.server.app import Observer
from fedthorn.server.deploy.audit_log import AuditLog
from fedthorn.server.deploy.verdicts import final_notices, members_in, round_notices
from fedthorn.server.evaluation import Models
from fedthorn.server.records import Record, of_model
from fedthorn.server.run_folder import RunFolder
from fedthorn.strategies.state import State


class Auditor(Observer):
    def __init__(
        self, log: AuditLog, grid: LinkGrid, folder: RunFolder, scenario: Scenario
    ) -> None:
        self.log, self.grid, self.folder, self.scenario = log, grid, folder, scenario
        self._uploads: dict[int, str] = {}
        self._device_uploads: dict[int, dict[int, str]] = {}
        grid.on_reply = self._note_reply

    def clients(self, scenario: Scenario) -> Collection[int]:
        return super().clients(scenario) if scenario.two_tiers else self.grid.members

    def begin(self, scenario: Scenario, rounds_done: int) -> None:
        settings = flatten(scenario.model_dump(exclude_none=True, exclude={"server_seed"}))
        before = _last_settings(self.log.lines()) or settings
        defaults = flatten(Scenario().model_dump())  # for the keys that an earlier release lacked
        before = {key: defaults.get(key) for key in settings} | before
        changed = [key for key in sorted(before | settings) if before.get(key) != settings.get(key)]
        facts = {"rounds_done": rounds_done, "version": version("fedthorn")}
        self.log.start(facts | {"settings": settings, "changed": changed})
        self.grid.name_run(run_id_of(self.log.lines()[0]))

    def round(self, record: Record, arrays: State) -> None:
        facts = {"round": record["round"], "model_sha256": tensors_sha256(arrays)}
        facts["uploads"] = [_upload(one, self._uploads) for one in members_in(record)]
        if self.scenario.two_tiers:
            facts["devices"] = [_upload(one, self._told_of(one["id"])) for one in record["clients"]]
        self._uploads, self._device_uploads = {}, {}
        self.log.note(chain.ROUND, facts)
        for member, notice in round_notices(self.scenario, record, self.log.head).items():
            self.grid.tell(member, notice.content())

    def finish(self, models: Models, summary: Record) -> None:
        name = "student" if self.scenario.two_tiers else "model"
        (learner, weights), figures, folder = models[name], of_model(summary, name), self.folder
        files = {
            str(one.relative_to(folder.path)): file_sha256(one) for one in folder.audited_files()
        }
        shared = shared_sha256(read_weights_file(folder.model_file(name)))
        given = {"file": folder.model_file(name).name, "sha256": shared}
        facts = {key: summary[key] for key in ("rounds", "model_sha256")} | {"files": files}
        facts["sites_get"] = given | {"threshold": figures.get("threshold")}
        self.log.note(chain.CLOSE, facts)

        result = Result(
            model_sha256=shared,
            metric=summary["metric"],
            threshold=figures.get("threshold"),
            tells_verdicts=self.scenario.federation.verdicts != "never",
        )
        model = to_record(learner.layout.tensors(weights))
        notices = final_notices(self.scenario, folder.records(), self.grid.members, self.log.head)
        for member, notice in notices.items():
            self.grid.tell(member, notice.model_copy(update={"result": result}).content(model))

    def _note_reply(self, reply: Message) -> None:
        if digest := upload_sha256(reply):
            self._uploads[reply.metadata.src_node_id] = digest
            self._device_uploads[reply.metadata.src_node_id] = device_uploads_in(reply)

    def _told_of(self, device: int) -> dict[int, str]:
        return self._device_uploads.get(self.scenario.assistant_of(device), {})


def _upload(outcome: Record, hashes: dict[int, str]) -> Record:
    facts = {"id": outcome["id"], "sha256": hashes.get(outcome["id"])}
    return facts | {key: outcome[key] for key in ("weight", "reason", "epsilon")}


def _last_settings(lines: Sequence[bytes]) -> Record | None:
    """A damaged line is for `verify` to find."""
    for line in reversed(lines):
        with suppress(ValueError, LookupError, TypeError):
            return dict(json.loads(line)["settings"])
    return None
