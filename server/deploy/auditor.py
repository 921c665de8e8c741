"""Following a deployed run: it goes into the audit log, and the sites hear their part of it."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version

from flwr.app import Message
from torch import Tensor

from fedthorn.core.audit import chain
from fedthorn.core.checksums import file_sha256, shared_sha256, tensors_sha256
from fedthorn.core.config.keys import flatten
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.topology import topology_of
from fedthorn.core.errors import RunError
from fedthorn.core.files import WriteError
from fedthorn.core.training.weight_files import read_weights_file
from fedthorn.core.transport.grid import LinkGrid
from fedthorn.core.wire.messages import to_record, upload_sha256
from fedthorn.core.wire.notices import Recipe, Result, device_uploads_in
from fedthorn.core.wire.outcomes import Outcome
from fedthorn.server.app import Job
from fedthorn.server.deploy.audit_log import AuditLog
from fedthorn.server.deploy.verdicts import members_in, notices
from fedthorn.server.observers import Observer, RunStart
from fedthorn.server.records import Record, RoundRecord, of_model


class Auditor(Observer):
    essential = True

    def __init__(self, log: AuditLog, grid: LinkGrid, job: Job) -> None:
        self.log, self.grid, self.job, self.scenario = log, grid, job, job.scenario
        self._uploads: dict[int, str] = {}
        self._latest: dict[int, str] = {}
        """Also of earlier rounds, since a slow site's update counts in several."""
        self._device_uploads: dict[int, dict[int, str]] = {}
        grid.on_reply = self._note_reply

    def on_start(self, run: RunStart) -> None:
        settings = dict(run.settings)
        before = _last_settings(self.log.lines()) or settings
        defaults = flatten(Scenario().model_dump())  # for the keys that an earlier release lacked
        before = {key: defaults.get(key) for key in settings} | before
        changed = [key for key in sorted(before | settings) if before.get(key) != settings.get(key)]
        facts = {"rounds_done": len(run.rounds), "version": version("fedthorn")}
        self.log.start(facts | {"settings": settings, "changed": changed})
        self.grid.name_run(chain.run_id_of(self.log.lines()[0]))

    def before_checkpoint(self, record: RoundRecord, weights: Mapping[str, Tensor]) -> None:
        facts: Record = {"round": record.round, "model_sha256": tensors_sha256(weights)}
        self._latest |= self._uploads
        facts["uploads"] = [
            _upload(one, self._latest if one.age else self._uploads) for one in members_in(record)
        ]
        if record.tiers:
            facts["devices"] = [_upload(one, self._told_of(one.id)) for one in record.clients]
        facts |= record.model_dump(include={"trial", "back_to"}, exclude_none=True)
        self._uploads, self._device_uploads = {}, {}
        self.log.note(chain.ROUND, facts)
        for member, notice in notices(self.scenario, [record], self.log.head).items():
            self.grid.tell(member, notice.content())

    def on_finish(self, summary: Record) -> None:
        name = topology_of(self.scenario).models[-1]
        learner, weights = self.job.final_models[name]
        figures, folder = of_model(summary, name), self.job.folder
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
            recipe=Recipe.of(self.scenario, summary["metric"]),
        )
        model = to_record(learner.layout.tensors(weights))
        last = notices(self.scenario, folder.rounds(), self.log.head, self.grid.members)
        for member, notice in last.items():
            self.grid.tell(member, notice.model_copy(update={"result": result}).content(model))

    def on_stop(self, error: BaseException) -> None:
        is_ours = isinstance(error, RunError | WriteError)
        self.log.witness(chain.STOPPED, {"reason": str(error) if is_ours else type(error).__name__})

    def _note_reply(self, reply: Message) -> None:
        if digest := upload_sha256(reply):
            self._uploads[reply.metadata.src_node_id] = digest
            self._device_uploads[reply.metadata.src_node_id] = device_uploads_in(reply)

    def _told_of(self, device: int) -> dict[int, str]:
        return self._device_uploads.get(self.scenario.assistant_of(device), {})


def _upload(outcome: Outcome, hashes: dict[int, str]) -> Record:
    facts = {"id": outcome.id, "sha256": hashes.get(outcome.id)}
    return facts | {"weight": outcome.weight, "reason": outcome.reason, "epsilon": outcome.epsilon}


def _last_settings(lines: Sequence[bytes]) -> Record | None:
    """A damaged line is for `verify` to find."""
    for line in reversed(lines):
        with suppress(ValueError, LookupError, TypeError):
            return dict(json.loads(line)["settings"])
    return None
