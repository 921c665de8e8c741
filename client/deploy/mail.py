"""What a deployed party does beside training: it keeps receipts, and reads the server's notices."""

from dataclasses import dataclass, field

from flwr.app import Message

from fedthorn.client.deploy.site_folder import SiteFolder
from fedthorn.client.site import Site, read_weights
from fedthorn.core.audit.receipts import Receipt, model_files
from fedthorn.core.errors import Halt, RunError
from fedthorn.core.files import WriteError
from fedthorn.core.log import Notify
from fedthorn.core.transport.grid import LinkGrid
from fedthorn.core.wire.codec import Codec
from fedthorn.core.wire.messages import ARRAYS, DECLINED, upload_sha256
from fedthorn.core.wire.notices import Notice, Verdicts, attach_device_uploads
from fedthorn.core.wire.reasons import commonest
from fedthorn.strategies.gate import read_figures

MOST_REASONS = 5


@dataclass
class Mail:
    notify: Notify

    def enter_run(self, run_id: str) -> None:
        """Before any message of that run."""

    def working(self, server_round: int) -> None:
        """Before the party trains or evaluates."""

    def sending(self, reply: Message, server_round: int) -> None:
        """Before a reply leaves."""

    def receive(self, message: Message) -> Notice:
        notice = Notice.read(message)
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


@dataclass
class SiteMail(Mail):
    site: Site
    folder: SiteFolder | None
    _is_spent: bool = False
    _run_id: str = ""

    def enter_run(self, run_id: str) -> None:
        if self.folder:
            self.folder.enter_run(run_id)
        self._run_id = run_id
        self.site.state.load_state_dict(self.folder.kept_state(run_id) if self.folder else {})

    def working(self, server_round: int) -> None:
        if self.folder:
            self.folder.enter_round(server_round)

    def sending(self, reply: Message, server_round: int) -> None:
        if self.folder and self.site.state.changed:
            try:
                self.folder.keep_state(self._run_id, self.site.state.state_dict())
            except WriteError as error:  # the update still leaves: it may have spent privacy
                self.notify(f"round {server_round}: a restart would lose this state: {error}")
        if self.folder and (digest := upload_sha256(reply)):
            Receipt(site=self.site.client, round=server_round, sent=digest).write(self.folder.path)
        if reply.has_content() and DECLINED in read_figures(reply.content) and not self._is_spent:
            self._is_spent = True
            self.notify(f"round {server_round}: this update would exceed the privacy budget")

    def receive(self, message: Message) -> Notice:
        notice, site = super().receive(message), self.site
        if self.folder is None:
            return notice
        self.folder.enter_round(notice.round + 1)  # which a stop may have cut short
        if result := notice.result:
            try:
                weights = read_weights(message, ARRAYS, Codec(site.learner.layout))
                self.folder.save(site, weights, notice, result)
            except Exception as error:  # or a model from an earlier end would pass for this one
                cause = f"the final model is not in {self.folder.path}: {error}"
                raise Halt(RunError(cause)) from None
            self.notify(f"the final model is in {self.folder.path}")
        files = model_files(self.folder.path) if result else None
        receipt = Receipt(site=site.client, round=notice.round, head=notice.head, files=files)
        receipt.write(self.folder.path)
        return notice


@dataclass
class AssistantMail(Mail):
    """It passes notices down to its devices, and the hashes of their updates up."""

    devices: LinkGrid
    _uploads: dict[tuple[int, int], str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.devices.on_reply = self._note_reply

    def enter_run(self, run_id: str) -> None:
        self.devices.name_run(run_id)

    def sending(self, reply: Message, server_round: int) -> None:
        if reply.has_content():
            ours = self._uploads.items()  # a round that failed leaves its own behind
            attach_device_uploads(reply, {n: one for (at, n), one in ours if at == server_round})
        self._uploads = {}

    def receive(self, message: Message) -> Notice:
        notice = super().receive(message)
        model = message.content.array_records.get(ARRAYS)
        for device in self.devices.members if notice.result else notice.devices:
            theirs = {"own": notice.devices.get(device, Verdicts()), "devices": {}}
            self.devices.tell(device, notice.model_copy(update=theirs).content(model))
        return notice

    def _note_reply(self, reply: Message) -> None:
        if digest := upload_sha256(reply):
            self._uploads[int(reply.metadata.group_id), reply.metadata.src_node_id] = digest
