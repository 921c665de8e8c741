"""One deployed run, from the server's kit to a finished folder."""

import math
from collections.abc import Callable

from flwr.app import Context, RecordDict

from fedthorn.core.audit.chain import STOPPED
from fedthorn.core.data.splits import load_splits
from fedthorn.core.errors import RunError
from fedthorn.core.files import WriteError, make_private_folder
from fedthorn.core.log import Notify
from fedthorn.core.transport.grid import Waiting
from fedthorn.core.transport.replies import reply_limit
from fedthorn.core.transport.superlink import host_superlink
from fedthorn.core.wire.messages import wire_bytes
from fedthorn.server.app import Job, make_server_app
from fedthorn.server.deploy.audit_log import AuditLog
from fedthorn.server.deploy.auditor import Auditor
from fedthorn.server.deploy.plan import ServerPlan
from fedthorn.server.description import Description
from fedthorn.server.records import Record
from fedthorn.server.run_folder import RunFolder

MEMORY_PER_DEVICE = 2048


def serve(
    plan: ServerPlan,
    folder: RunFolder,
    *,
    resume: bool,
    on_round: Callable[[Record], None],
    on_start: Callable[[Description], None],
    on_finish: Callable[[Record], None],
    notify: Notify,
) -> None:
    """Runs it. `on_finish` gets the summary, while the sites fetch the model."""
    scenario, federation = plan.scenario, plan.scenario.federation
    splits = load_splits(scenario, plan.kit.schema())
    names = plan.client_names()

    def after_round(record: Record) -> None:
        names.update(plan.client_names())
        on_round(record)

    job = Job(
        scenario,
        splits,
        folder,
        simulated=False,
        resume=resume,
        on_round=after_round,
        on_start=on_start,
        names=names,
    )
    model_bytes = wire_bytes(job.coordinator.arrays()) + job.coordinator.extra_bytes
    if scenario.two_tiers:
        # An assistant also sends its rule's memory, which can hold three students.
        model_bytes = 3 * model_bytes + MEMORY_PER_DEVICE * federation.clients
    # With two tiers, the same share of the round's assistants.
    quorum = math.ceil(federation.quorum * scenario.nodes_per_round / federation.per_round)
    waiting = Waiting(
        quorum=quorum, join_timeout=federation.join_timeout, patience=federation.patience
    )
    make_private_folder(folder.path)
    log = AuditLog(folder.audit_file, plan.credentials)
    with host_superlink(
        listen=plan.listen,
        credentials=plan.credentials,
        roster=plan.roster,
        max_reply_bytes=reply_limit(model_bytes),
        model=job.coordinator.signature,
        waiting=waiting,
        notify=notify,
        witness=log.witness,
        scratch=job.budget.scratch(model_bytes, scenario.nodes_per_round),
    ) as grid:
        notify(f"listening on {plan.listen} as {plan.kit.listener.address}")
        context = Context(grid.run.run_id, 0, node_config={}, state=RecordDict(), run_config={})
        job.observer = Auditor(log, grid, folder, job.scenario)
        try:
            make_server_app(job)(grid, context)
        except BaseException as error:
            is_ours = isinstance(error, RunError | WriteError)
            log.witness(STOPPED, {"reason": str(error) if is_ours else type(error).__name__})
            raise
        on_finish(folder.summary())
        grid.dismiss(federation.linger, federation.deadline)
