"""One deployed run, from the server's kit to a finished folder."""

from collections.abc import Callable

from flwr.app import ArrayRecord, Context, RecordDict

from fedthorn.core import kit as files
from fedthorn.core.data.splits import load_splits
from fedthorn.core.errors import InputError
from fedthorn.core.fleet import MAX_MESSAGE_BYTES, Notify
from fedthorn.server.app import Job, make_server_app
from fedthorn.server.deploy.grid import Waiting
from fedthorn.server.deploy.plan import ServerPlan
from fedthorn.server.deploy.replies import ALLOWANCE_BYTES
from fedthorn.server.deploy.superlink import host_superlink
from fedthorn.server.run_folder import Record, RunFolder


def serve(
    plan: ServerPlan,
    folder: RunFolder,
    *,
    resume: bool,
    on_round: Callable[[Record], None],
    notify: Notify,
) -> Record:
    """Runs it, and gives its summary."""
    scenario, federation = plan.scenario, plan.scenario.federation
    splits = load_splits(scenario)
    if splits.schema != plan.kit.schema():
        raise InputError(
            f"the server's data is no longer what {plan.kit.folder / files.SCHEMA} describes"
        )
    names = plan.roster().names

    def after_round(record: Record) -> None:
        names.update(plan.roster().names)
        on_round(record)

    job = Job(
        scenario, splits, folder, simulated=False, resume=resume, on_round=after_round, names=names
    )
    limit = reply_limit(job.strategy.initial_arrays())
    waiting = Waiting(
        quorum=federation.quorum, join_timeout=federation.join_timeout, patience=federation.patience
    )
    with host_superlink(
        listen=plan.listen,
        credentials=plan.credentials,
        roster=plan.roster,
        max_reply_bytes=limit,
        waiting=waiting,
        notify=notify,
    ) as grid:
        notify(f"listening on {plan.listen} as {plan.kit.listener.address}")
        context = Context(grid.run.run_id, 0, node_config={}, state=RecordDict(), run_config={})
        make_server_app(job)(grid, context)
    return folder.summary()


def reply_limit(model: ArrayRecord) -> int:
    """The most bytes that a reply with this model can need."""
    limit = model.count_bytes() + ALLOWANCE_BYTES
    if limit > MAX_MESSAGE_BYTES:
        raise InputError(f"the model takes {limit:,} bytes, and a message can hold only 2 GiB")
    return limit
