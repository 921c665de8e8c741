"""The progress bar of a run, and its closing summary."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from fedthorn.cli.console import messages, results
from fedthorn.core.text import visible
from fedthorn.server.description import Description
from fedthorn.server.report import write_report

Record = Mapping[str, Any]
MOST_IDS = 12


@contextmanager
def round_progress(title: str, rounds: int) -> Iterator[Callable[[Record], None]]:
    """A bar in a terminal, and a line per evaluation in a log. Call what it gives each round."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        console=messages,
        disable=not messages.is_terminal,
        refresh_per_second=4,
    )
    task = bar.add_task(visible(title), total=rounds, status="starting")
    score, refused, sampled = "", 0, 0
    told: set[str] = set()

    def show(record: Record) -> None:
        nonlocal score, refused, sampled
        reasons = [client["reason"] for client in record["clients"]]
        refused, sampled = refused + sum(map(bool, reasons)), sampled + len(reasons)
        if evaluated := "loss" in record:
            score = f"{headline(record)}  "
        status = f"{score}refused {refused} of {sampled}"
        bar.update(task, completed=record["round"], status=status)
        if (note := record.get("note")) and note not in told:
            told.add(note)
            refusal = next((f" (first refusal: {reason})" for reason in reasons if reason), "")
            messages.print(f"round {record['round']} left the model as it was: {note}{refusal}")
        if evaluated and not messages.is_terminal:
            messages.print(f"round {record['round']}/{rounds}  {status}")

    with bar:
        yield show


def print_description(*descriptions: Description) -> None:
    """Says what one run, or all the runs of a comparison, will do."""
    table = _two_columns()
    for topic in descriptions[0]:
        lines = list(dict.fromkeys(description[topic] for description in descriptions))
        more = [f"and {len(lines) - MOST_IDS} more"] * (len(lines) > MOST_IDS)
        table.add_row(topic, "\n".join(lines[:MOST_IDS] + more))
    messages.print(table, "", soft_wrap=False)


def headline(figures: Record) -> str:
    if "accuracy" in figures:
        return f"accuracy {figures['accuracy']:.1%}"
    return f"RMSE {_number(figures.get('rmse'))}"


def details(figures: Record) -> list[str]:
    if "recall" not in figures:
        return []
    weakest = min(figures["recall"], key=figures["recall"].get)
    return [
        f"balanced accuracy {figures['balanced_accuracy']:.1%}, AUROC {_number(figures['auroc'])}",
        f"lowest recall {figures['recall'][weakest]:.1%}, for class {weakest}",
    ]


def print_summary(summary: Record, out: Path) -> None:
    names = summary.get("names", {})

    def listed(clients: Iterable[int]) -> str:
        labels = [names.get(str(client), str(client)) for client in clients]
        more = f" and {len(labels) - MOST_IDS} more" if len(labels) > MOST_IDS else ""
        return ", ".join(labels[:MOST_IDS]) + more

    table = _two_columns()
    table.add_row("Test", f"{headline(summary)}, loss {_number(summary['loss'])}")
    for line in details(summary):
        table.add_row("", line)
    if "backdoor_success" in summary:
        table.add_row("Backdoor", f"succeeds on {summary['backdoor_success']:.1%}")
    if "validation" in summary:
        table.add_row("Validation", headline(summary["validation"]))
    for name, model in summary.get("models", {}).items():
        table.add_row(name.capitalize(), f"{headline(model)}, {model['parameters']:,} parameters")
    for site in summary.get("sites", [])[:MOST_IDS]:
        table.add_row(f"Site {listed([site['id']])}", f"says {headline(site)} on its own data")

    flagged, attackers = set(summary["flagged"]), set(summary.get("attackers", []))
    if attackers:
        caught = f"{len(flagged & attackers)} of {len(attackers)} attackers"
        table.add_row("Flagged", f"{caught}, and {len(flagged - attackers)} honest clients")
    if flagged or not attackers:
        table.add_row("" if attackers else "Flagged", listed(sorted(flagged)) or "nobody")
    if assistants := summary.get("tiers", {}).get("flagged_assistants"):
        table.add_row("", f"and assistant {', '.join(map(str, assistants))}")
    traffic = f"{decimal(summary['bytes_up'])} up, {decimal(summary['bytes_down'])} down"
    table.add_row("Rounds", f"{summary['rounds']} in {summary['seconds']:.1f} s, {traffic}")
    table.add_row("Model", f"sha256 {summary['model_sha256'][:16]}")
    table.add_row("Folder", str(out))
    table.add_row("Report", str(write_report(out)))
    results.print(table, soft_wrap=False)


def _two_columns() -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    return table


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4g}"
