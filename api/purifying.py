"""`purify`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedthorn.api.arguments import Arguments, Where
from fedthorn.api.process import borrowed_process
from fedthorn.api.progress import print_summary, progress_bar
from fedthorn.api.runs import Run
from fedthorn.core.audit.receipts import refuse_site_folder
from fedthorn.core.config.keys import DATA_KEYS, SITES, nest
from fedthorn.core.config.objects import ObjectName, is_object
from fedthorn.core.config.scenario import ALONE, Scenario
from fedthorn.core.config.settings import Problems
from fedthorn.core.config.stored import stored_values
from fedthorn.core.errors import InputError
from fedthorn.core.files import make_private_folder
from fedthorn.server.report import write_report
from fedthorn.server.run_folder import RunFolder

MAY_CHANGE = {
    *(*DATA_KEYS, SITES, "data.dir", "model.name", "model.weights", "model.from_run"),
    *("attack.name", "strategy.name", "train.loss", "train.device", "train.threads"),
    "server.threads",
    *("purify.steps", "purify.max_cost"),
}
"""What says where the run's data and code are now, and how to purify."""


def purify(
    run: Where,
    *,
    out: Where,
    unlabelled: Any = None,
    steps: int | None = None,
    max_cost: float | None = None,
    overrides: Mapping[str, Any] | None = None,
    model: Any = None,
    data: Any = None,
    sites: Any = None,
    test: Any = None,
    reference: Any = None,
    attack: Any = None,
    loss: Any = None,
    progress: bool = True,
) -> Run:
    """Distils a finished run's model into a fresh one, which leaves its backdoors behind.

    The summary's `purified` holds the figures from `before`, and the share of the test set's
    predictions that `changed`. Give `model` to `loss` again if the run had them as objects.

    Args:
        run: The run's folder, or the `Run`. It is not changed.
        out: A new folder, which becomes a finished run with the fresh model.
        unlabelled: More clean inputs, in any form that `predict` takes. Labels are passed over.
        steps: How many batches to train on: 2,500, or 400 for a model from a hub.
        max_cost: The most points of the test score that it may cost: 2. A point is 0.01 of a
            share such as accuracy, or 2% of an error such as RMSE.
        overrides: Where the run's data is now, as in `{"data.dir": "/data"}`.
        progress: Whether to show the progress and the summary.

    Raises:
        InputError: Something that was given is wrong. It is a `ValueError`.
        RunError: The fresh model lost more than `max_cost`. Nothing was written.
    """
    source, folder = RunFolder(Path(run)), RunFolder(Path(out))
    refuse_site_folder(source.path, "purify the server's folder, where its clean data is")
    source.summary()
    if folder.path.exists() and (folder.path.is_file() or any(folder.path.glob("[!.]*"))):
        raise InputError(f"{folder.path} is not an empty folder; choose another with --out")
    with borrowed_process():
        own = {"purify.unlabelled": unlabelled, "purify.steps": steps, "purify.max_cost": max_cost}
        own = {key: value for key, value in own.items() if value is not None}
        of_data = {"data": data, "sites": sites, "test": test, "reference": reference}
        changes = Arguments().changes(
            {**(overrides or {}), **own}, model=model, attack=attack, loss=loss, **of_data
        )
        scenario = _scenario(source, changes)

        from fedthorn.server.purify.stored_run import purify_run

        if scenario.server_seed is not None or source.audit_file.exists():
            make_private_folder(folder.path)
        with progress_bar(shown=progress) as bar:
            task = bar.add_task("purifying", total=None)
            summary = purify_run(
                source, folder, scenario, lambda n, of: bar.update(task, completed=n, total=of)
            )
        report = write_report(folder.path)
        if progress:
            print_summary(summary, report)
        return Run(folder.path, summary, folder.records())


def _scenario(source: RunFolder, changes: Mapping[str, Any]) -> Scenario:
    """It imports no rule, which may have moved and has no part in this."""
    if fixed := sorted(changes.keys() - MAY_CHANGE):
        raise Problems((fixed[0], "is the run's own, and purify cannot change it"))
    values = stored_values(source.scenario_file)
    values = {key: one for key, one in values.items() if not key.startswith("purify.")}
    scenario = Scenario.parse(nest(values | {"purify.enabled": True} | dict(changes)))
    if scenario.strategy.name == ALONE:
        raise InputError(f"{source.path} holds a model for each site, and no federated one")
    missing = is_object(scenario.attack.name) and not isinstance(scenario.attack.name, ObjectName)
    return scenario.with_section("attack", name="none") if missing else scenario
