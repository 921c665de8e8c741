"""A deployed party in a run: it answers the server, keeps receipts, and reads the notices."""

import time
from abc import ABC, abstractmethod

from flwr.app import ArrayRecord, Context, Message, MessageType

from fedthorn.client.app import make_assistant_app, make_client_app
from fedthorn.client.assistant import Assistant
from fedthorn.client.attacks import Silence
from fedthorn.client.deploy.site_folder import Final, SiteFolder
from fedthorn.client.deploy.watcher import PartyWatcher
from fedthorn.client.sealing import Keys
from fedthorn.client.site import Site, read_weights
from fedthorn.core.audit.receipts import Receipt, model_files, read_receipts, rounds_trained
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.errors import Halt, RunError
from fedthorn.core.files import WriteError
from fedthorn.core.kits.keys import fingerprint
from fedthorn.core.kits.kit import Uplink
from fedthorn.core.log import Notify
from fedthorn.core.status.snapshot import Score
from fedthorn.core.text import printable
from fedthorn.core.training.devices import card_failure
from fedthorn.core.training.personal_file import OwnModel
from fedthorn.core.transport.connection import FleetConnection
from fedthorn.core.transport.grid import LinkGrid
from fedthorn.core.transport.node import Node
from fedthorn.core.wire.codec import Codec
from fedthorn.core.wire.messages import ARRAYS, DECLINED, EPSILON, answer, records_in, upload_sha256
from fedthorn.core.wire.notices import Notice, Result, Verdicts, attach_device_uploads
from fedthorn.core.wire.outcomes import Outcome
from fedthorn.core.wire.reasons import NO_BUDGET, commonest
from fedthorn.strategies.fedta.protocol import AssistantReport
from fedthorn.strategies.gate import read_figures

MOST_REASONS = 5
_PROGRESS_SECONDS = 10.0


class Party(ABC):
    """A client or an assistant that is ready to join."""

    scenario: Scenario
    notify: Notify
    watcher: PartyWatcher
    signature: str
    """Describes its models, which the server compares with its own."""
    description: str
    model_bytes: int
    _told_at = -_PROGRESS_SECONDS

    @abstractmethod
    def enter_run(self, run_id: str) -> None:
        """Before any message of that run."""

    @abstractmethod
    def work(self, message: Message, context: Context, server_round: int) -> Message:
        """Trains or evaluates, and records the reply before it leaves."""

    def take_part(self, uplink: Uplink, connection: FleetConnection, wait: float) -> None:
        """Returns when the run is over."""
        self.notify(f"{uplink.name} is ready: {self.description}")
        if self.scenario.attack.name != "none":
            self.notify(f"this is a drill: it attacks with {self.scenario.attack.name}")
        # An assistant is also sent its rule's memory, which can hold three students.
        connection.max_message_bytes += 4 * self.model_bytes
        self.watcher.node = Node(
            connection, self._answer, uplink.id, wait, self.notify, self.signature, self.enter_run
        )
        self.watcher.node.serve()

    def _answer(self, message: Message, context: Context) -> Message | None:
        if (task := message.metadata.message_type) == MessageType.QUERY:
            self.receive(message)
            return answer(message, None, {})
        server_round, started = int(message.metadata.group_id), time.monotonic()
        try:
            reply = self.work(message, context, server_round)
        except Silence:
            return None
        except Exception:
            if failure := card_failure():
                raise Halt(failure) from None
            raise
        if (now := time.monotonic()) - self._told_at >= _PROGRESS_SECONDS:
            self._told_at = now
            self.notify(printable(f"round {server_round}: {task} took {now - started:.1f} s"))
        return reply

    def receive(self, message: Message) -> Notice:
        notice = Notice.read(message)
        self.watcher.on_notice(notice)
        if notice.result is None:
            for one in notice.own.refused:
                self.notify(f"round {one.round}: the server refused the update: {one.reason}")
        elif notice.result.tells_verdicts or notice.own.refused:
            self._sum_up(notice.own)
        return notice

    def _sum_up(self, verdicts: Verdicts) -> None:
        flag = ", and flagged this site" * verdicts.flagged
        self.notify(
            f"the server refused {len(verdicts.refused) or 'none'} of this site's updates{flag}"
        )
        for latest, count in commonest(verdicts.refused, MOST_REASONS):
            self.notify(f"  {count}, last in round {latest.round}: {latest.reason}")


class SiteParty(Party):
    def __init__(
        self,
        site: Site,
        folder: SiteFolder | None,
        notify: Notify,
        watcher: PartyWatcher,
        keys: Keys | None = None,
    ) -> None:
        """With `keys`, no update leaves unmasked."""
        self.site, self.scenario, self.folder = site, site.scenario, folder
        self.notify = folder.also_logged(notify) if folder else notify
        model, learner = site.scenario.model.name, site.learner
        self.signature, self.model_bytes = learner.signature, learner.layout.bytes
        description = f"{len(site.examples):,} examples, model {model}, device {learner.device}"
        self.description = description + site.training.describe(site.examples)
        self._app, self._is_spent = make_client_app(lambda _: site, keys), False
        self._keys = keys
        self.final: Final | None = None
        """Once the final model has come, if the site has more to do with it."""
        self._trained_in = rounds_trained(read_receipts(folder.path) if folder else [])
        self.watcher, spent = watcher, site.training.claims().get(EPSILON)
        watcher.on_ready(site.scenario.privacy.epsilon, spent, self._trained_in)
        if keys:
            self.description += f"; masked, for the helper {fingerprint(keys.helper)}"

    def enter_run(self, run_id: str) -> None:
        self.site.state.load_state_dict(self.folder.enter_run(run_id) if self.folder else {})
        if self._keys:
            self._keys.run = run_id

    def work(self, message: Message, context: Context, server_round: int) -> Message:
        if self.folder:
            self.folder.enter_round(server_round)
        reply = self._app(message, context)
        if self.folder and self.site.state.changed:
            try:
                self.folder.keep_state(self.site.state.state_dict())
            except WriteError as error:  # the update still leaves: it may have spent privacy
                self.notify(f"round {server_round}: a restart would lose this state: {error}")
        if self.folder and (digest := upload_sha256(reply)):
            Receipt(site=self.site.client, round=server_round, sent=digest).write(self.folder.path)
        if reply.has_content() and records_in(reply.content, ArrayRecord):
            self._trained_in.add(server_round)
        figures = read_figures(reply.content) if reply.has_content() else {}
        if DECLINED in figures and not self._is_spent:
            self._is_spent = True
            self.notify(f"round {server_round}: this update would exceed the privacy budget")
        if message.metadata.message_type == MessageType.TRAIN:
            self.watcher.on_update(figures.get(EPSILON), NO_BUDGET if DECLINED in figures else None)
        elif figures:
            metric = self.site.examples.schema.task.default_metric
            self.watcher.on_score(Score(metric, figures.get(metric), server_round))
        return reply

    def receive(self, message: Message) -> Notice:
        notice, folder = super().receive(message), self.folder
        if folder:
            folder.enter_round(notice.round + 1)  # which a stop may have cut short
        if (result := notice.result) and (folder or result.recipe):
            try:
                self._take_model(message, notice, result)
            except Exception as error:  # or a model from an earlier end would pass for this one
                where = f"is not in {folder.path}" if folder else "cannot be read"
                raise Halt(RunError(f"the final model {where}: {error}")) from None
        if folder:
            files, site = model_files(folder.path) if result else None, self.site.client
            Receipt(site=site, round=notice.round, head=notice.head, files=files).write(folder.path)
        return notice

    def _take_model(self, message: Message, notice: Notice, result: Result) -> None:
        weights = read_weights(message, ARRAYS, Codec(self.site.learner.layout))
        if self.folder:
            self.folder.save(self.site, weights, notice, result)
            self.notify(f"the final model is in {self.folder.path}")
        if result.recipe:
            model = OwnModel(weights, result.threshold)
            self.final = Final(model, notice.round, result.recipe, len(self._trained_in))


class AssistantParty(Party):
    """It passes notices down to its devices, and the hashes of their updates up."""

    def __init__(
        self, assistant: Assistant, devices: LinkGrid, notify: Notify, watcher: PartyWatcher
    ) -> None:
        self.scenario, self.devices, self.notify = assistant.scenario, devices, notify
        self.watcher, watcher.links = watcher, lambda: devices.links("site")
        devices.get_node_ids()  # waits for them, so that the server's first round finds them there
        devices.on_reply = self._note_reply
        models, (student, own) = assistant.scenario.model, assistant.learners.values()
        self.signature = assistant.signature
        self.model_bytes = student.layout.bytes + own.layout.bytes
        self.description = (
            f"{len(assistant.distiller.public):,} public examples, "
            f"models {models.name} and {models.assistant}, "
            f"rule {assistant.config.assistant_rule.name}, device {student.device}"
        )
        self._app = make_assistant_app(assistant, lambda _: devices)
        self._uploads: dict[int, str] = {}

    def enter_run(self, run_id: str) -> None:
        self.devices.name_run(run_id)

    def work(self, message: Message, context: Context, server_round: int) -> Message:
        self._uploads = {}
        reply = self._app(message, context)
        if reply.has_content():
            attach_device_uploads(reply, self._uploads)
            report, _ = AssistantReport.read(reply.content)
            outcomes = [Outcome(**dict(device)) for device in report.devices]
            self.watcher.devices.add("site", server_round, outcomes, time.time())
        self.watcher.on_update(None, None)
        return reply

    def receive(self, message: Message) -> Notice:
        notice = super().receive(message)
        model = message.content.array_records.get(ARRAYS)
        for device in self.devices.members if notice.result else notice.devices:
            theirs = {"own": notice.devices.get(device, Verdicts()), "devices": {}}
            self.devices.tell(device, notice.model_copy(update=theirs).content(model))
        return notice

    def _note_reply(self, reply: Message) -> None:
        if digest := upload_sha256(reply):
            self._uploads[reply.metadata.src_node_id] = digest
