"""`fedthorn status`. It imports so little that it can serve as a probe."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.cells import cell_len

from fedthorn.core.errors import InputError
from fedthorn.core.metrics import METRICS, Metric
from fedthorn.core.status.snapshot import SiteStatus, Status, Wait
from fedthorn.core.status.watcher import STATUS
from fedthorn.core.text import list_names, visible
from fedthorn.server.status.reading import status_of

STATES = {
    "frozen": "frozen: its process exists, but does not run",
    "dead": "dead: its process is gone, and had not finished",
    "unfinished": "unfinished; the release that ran it kept no status, so it may still be running",
}
WAITS = {
    "join": "for {} to join",
    "quorum": "for {}, since the round lacks its quorum",
    "answer": "for {} to answer",
    "fetch": "for {} to fetch the model",
    "connection": "for a connection to {}",
    "work": "for work from {}",
}
QUIET_SECONDS = 20
"""A process that is well gives a sign of life more often."""


def status(
    folder: Annotated[
        Path,
        typer.Argument(metavar="FOLDER", help="The --out of a run, a party or a comparison."),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for a script.")] = False,
) -> None:
    """Show what a server, a site or a simulation is doing. Exits with 1 if it failed or is dead."""
    found = status_of(folder)
    typer.echo(json.dumps(STATUS.dump_python(found)) if as_json else shown(found))
    raise typer.Exit(0 if found.is_well else 1)


def main() -> None:
    """The command by itself, given the arguments after its name."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(status)
    try:
        app(sys.argv[2:], prog_name="fedthorn status")
    except InputError as error:
        typer.echo(f"Error: {visible(str(error))}", err=True)
        sys.exit(2)


def shown(status: Status) -> str:
    lines = _aligned(list(_facts(status)))
    columns = {title: list(map(cell, status.sites)) for title, cell in COLUMNS.items()}
    used = [[title, *cells] for title, cells in columns.items() if any(cells)]
    if used:
        rows = zip(*used, strict=True)
        lines += ["", *_aligned([[cell or "-" for cell in row] for row in rows])]
    unlisted = (status.clients or 0) - sum(site.role == "site" for site in status.sites)
    if used and unlisted > 0:
        lines.append(f"and {unlisted:,} more, of which there is no news")
    return "\n".join(lines)


def _facts(status: Status) -> Iterator[tuple[str, str]]:
    state = STATES.get(status.state, status.state)
    yield status.role.capitalize(), ", ".join(filter(None, [state, status.activity]))
    if status.error:
        yield "Error", status.error
    if status.heartbeat and (not status.is_well or time.time() - status.heartbeat > QUIET_SECONDS):
        yield "Last alive", _ago(status.heartbeat)
    if runs := status.runs:
        failed = f", {runs.failed:,} failed" * bool(runs.failed)
        yield "Runs", f"{runs.finished:,} of {runs.planned:,} finished{failed}"
    elif status.rounds:
        left = f", about {_span(status.seconds_left)} left" if status.seconds_left else ""
        yield "Rounds", f"{status.round:,} of {status.rounds:,} finished{left}"
    elif status.round:
        yield "Round", f"{status.round:,}"
    if status.waiting:
        yield "Waiting", _waiting(status.waiting)
    if status.note:
        unchanged = "the last round left the model as it was: " * (status.clients is not None)
        yield "Note", f"{unchanged}{status.note}"
    if score := status.score:
        metric = METRICS.get(score.metric, Metric(score.metric, ".4g"))
        text = f"{metric.title} {metric.text(score.value)}, after round {score.round:,}"
        yield "Held out" if status.role == "site" else "Test", text
    if status.epsilon_limit:
        yield "Privacy", f"the limit is epsilon {status.epsilon_limit:g}"


def _waiting(wait: Wait) -> str:
    text = WAITS[wait.reason].format(list_names(list(wait.names)) or "more members")
    return f"{text}, for up to {_span(wait.until - time.time())}" if wait.until else text


def _last_answer(site: SiteStatus) -> str:
    if (answer := site.last_answer) is None:
        return ""
    return f"round {answer.round:,}" + (f", {_ago(answer.time)}" if answer.time else "")


COLUMNS: dict[str, Callable[[SiteStatus], str | None]] = {
    "Name": lambda site: site.name,
    "Connection": lambda site: site.connection,
    "Standing": lambda site: site.standing,
    "Last answer": _last_answer,
    "Refused": lambda site: f"{site.refusals:,} of {site.updates:,}" if site.updates else None,
    "Epsilon": lambda site: None if site.epsilon is None else f"{site.epsilon:.3g}",
    "Its last update went unused": lambda site: site.reason,
}


def _ago(moment: float) -> str:
    return f"{_span(time.time() - moment)} ago"


def _span(seconds: float) -> str:
    for unit, size in {"days": 86_400, "h": 3_600, "min": 60}.items():
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Each row is one line, whatever it holds. A table of rich's is too slow for 1,000 sites."""
    rows = [[visible(c).replace("\n", r"\n").replace("\t", r"\t") for c in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(cell: str, width: int) -> str:
        return cell + " " * (width - cell_len(cell))

    return ["  ".join(map(padded, row, widths)).rstrip() for row in rows]
