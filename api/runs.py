"""`simulate`."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedthorn.api.arguments import Arguments, ScenarioLike, Where, check_engine
from fedthorn.api.process import borrowed_process
from fedthorn.api.progress import Terminal
from fedthorn.core.config.stored import stored_values
from fedthorn.core.errors import InputError
from fedthorn.core.resolver import Draft
from fedthorn.server.observers import Observer, checked_observers
from fedthorn.server.report import Reporter
from fedthorn.server.run_folder import RunFolder

ENGINES = ("auto", "ray", "flower", "local")


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    summary: dict[str, Any] = field(repr=False)
    """What `summary.json` holds."""
    rounds: list[dict[str, Any]] = field(repr=False)
    """The lines of `rounds.jsonl`."""

    def __fspath__(self) -> str:
        return str(self.folder)


class Stopped(KeyboardInterrupt):
    """Ctrl-C in a run that can be resumed. Its argument is the run's folder."""


def simulate(
    scenario: ScenarioLike = None,
    *,
    out: Where | None = None,
    overrides: Mapping[str, Any] | None = None,
    model: Any = None,
    data: Any = None,
    sites: Any = None,
    test: Any = None,
    reference: Any = None,
    rule: Any = None,
    attack: Any = None,
    loss: Any = None,
    observers: Sequence[Observer] = (),
    engine: str = "auto",
    workers: int | None = None,
    resume: bool = False,
    progress: bool = True,
) -> Run:
    """Simulates a federation, and writes its run folder.

    Each argument from `model` to `loss` also takes the name or the path that a scenario would give.

    Args:
        scenario: A TOML file, a preset's name, or a dict with a file's keys. Left out, it is the
            demo, or with data of your own a federation that suits it.
        out: The run folder. Left out, it is a new one in `runs/`.
        overrides: Values that replace the scenario's, by dotted key: `{"train.lr": 0.1}`.
        model: A function that builds a `torch.nn.Module`, or a module, which is copied.
        data: The training data, as a path, a DataFrame, or a Dataset of torch or of Hugging Face.
            It is dealt to the clients.
        sites: In place of `data`: each client's own, as a list or as a dict by name.
        test: The test set. Left out, it is split off.
        reference: The server's clean examples. Left out, they are split off.
        rule: A `Rule`, or its class.
        attack: An `Attack`, or its class.
        loss: From a batch's outputs and labels to their mean loss.
        observers: `Observer`s that follow the run, beside those that the scenario names.
        engine: `local` for this process, `ray` for Ray's actors, or `flower` for Flower's runtime.
            `auto` is forks of this process on Linux without a GPU, and otherwise this process,
            which Ray may join if the run is long.
        workers: How many Ray workers. Left out, one per core.
        resume: Go on with the run in `out`, if there is one.
        progress: Whether to show the run's description, progress and summary. Warnings always show.

    Raises:
        InputError: Something that was given is wrong. It is a `ValueError`.
        RunError: The run could not go on. It is a `RuntimeError`.
    """
    check_engine(engine, ENGINES, workers)
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the run")
    if resume and scenario is None and (saved := RunFolder(Path(out or "")).scenario_file).exists():
        scenario = saved
    with borrowed_process():
        of_data = {"data": data, "sites": sites, "test": test, "reference": reference}
        of_code = {"model": model, "rule": rule, "attack": attack, "loss": loss}
        draft = Arguments().draft(scenario, overrides, None, **of_code, **of_data)
        folder = RunFolder(Path(out) if out is not None else new_folder(draft.name))
        if resume and (schema := folder.stored_schema()) and schema.format == 1:
            # The defaults of the release that began the run take the place of today's.
            draft = Draft(values=stored_values(folder.scenario_file)).changed(draft.values)
        plan = draft.resolve()
        folder.check(resume)

        from fedthorn.simulation import run
        from fedthorn.simulation.engines.choice import settled
        from fedthorn.simulation.engines.forked_report import forked_reporter

        forks = settled(engine, workers, plan.train) == "forks"
        try:
            with (
                forked_reporter() if forks else nullcontext(Reporter()) as reporter,
                Terminal(plan) if progress else nullcontext(Observer()) as terminal,
            ):
                summary = run.simulate(
                    plan,
                    folder.path,
                    engine=engine,
                    workers=workers,
                    resume=resume,
                    observers=[*checked_observers(observers), reporter, terminal],
                )
        except KeyboardInterrupt:
            if folder.scenario_file.exists():
                raise Stopped(folder.path) from None
            raise
        return Run(folder.path, summary, folder.records())


def new_folder(name: str) -> Path:
    candidates = (Path("runs", f"{name}-{number}") for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())
