"""One deployed run, from the server's kit to a finished folder."""

from collections.abc import Sequence
from functools import partial

from flwr.app import Context, RecordDict

from fedthorn.core.config.topology import topology_of
from fedthorn.core.data.splits import load_splits
from fedthorn.core.files import make_private_folder
from fedthorn.core.log import Notify
from fedthorn.core.transport.grid import Waiting
from fedthorn.core.transport.replies import reply_limit
from fedthorn.core.transport.superlink import host_superlink
from fedthorn.server.app import Job, make_server_app
from fedthorn.server.deploy import same_kits
from fedthorn.server.deploy.audit_log import AuditLog
from fedthorn.server.deploy.auditor import Auditor
from fedthorn.server.deploy.deployments import deployment_of
from fedthorn.server.deploy.plan import ServerPlan
from fedthorn.server.observers import Observer
from fedthorn.server.run_folder import RunFolder
from fedthorn.server.status.watcher import RunWatcher


def serve(
    plan: ServerPlan,
    folder: RunFolder,
    *,
    resume: bool,
    observers: Sequence[Observer],
    watcher: RunWatcher,
    notify: Notify,
) -> None:
    """Runs it. The observers hear of its end while the sites fetch the model."""
    scenario, federation = plan.scenario, plan.scenario.federation
    same_kits.check_schema(scenario, plan.kit.schema())
    splits = load_splits(scenario, plan.kit.schema())
    job = Job(scenario, splits, folder, simulated=False, resume=resume, names=plan.client_names)
    signature = same_kits.as_in_kits(job.coordinator.signature, scenario, splits.test)
    deployment, per_round = deployment_of(scenario), topology_of(scenario).members_per_round
    model_bytes = deployment.reply_bytes(job.coordinator.arrays()) + job.coordinator.extra_bytes
    waiting = Waiting(
        quorum=deployment.quorum(),
        join_timeout=federation.join_timeout,
        join_grace=federation.join_grace,
        patience=federation.patience,
    )
    make_private_folder(folder.path)
    log = AuditLog(folder.audit_file, plan.credentials)
    with host_superlink(
        listen=plan.listen,
        credentials=plan.credentials,
        roster=plan.roster,
        max_reply_bytes=reply_limit(model_bytes),
        model=signature,
        waiting=waiting,
        notify=notify,
        witness=log.witness,
        scratch=job.budget.scratch(model_bytes, per_round),
    ) as grid:
        notify(f"listening on {plan.listen} as {plan.kit.listener.address}")
        context = Context(grid.run.run_id, 0, node_config={}, state=RecordDict(), run_config={})
        job.members = lambda: deployment.clients_among(grid.members)
        job.watcher, watcher.links = watcher, partial(grid.links, deployment.members_role)
        # The auditor comes first, so that none of these can keep an event out of the log.
        job.observers = [Auditor(log, grid, job), *observers]
        make_server_app(job)(grid, context)
        with watcher.published(folder.path):
            grid.dismiss(federation.linger, federation.deadline)
