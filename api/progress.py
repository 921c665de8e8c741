"""What the terminal shows of a run: its description, a progress bar, and its summary."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from fedthorn.api.console import messages, results
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.metrics import METRICS, leading_metric
from fedthorn.core.text import visible
from fedthorn.server import succession, trials
from fedthorn.server.description import learnt
from fedthorn.server.observers import Observer, RunStart
from fedthorn.server.purify.account import purification
from fedthorn.server.records import RoundRecord
from fedthorn.server.report import REPORT

Record = Mapping[str, Any]
MOST_REASONS = 3
MOST_IDS = 12


class Terminal(Observer):
    """A bar in a terminal, and a line per evaluation in a log. The bar shows while entered."""

    essential = True

    def __init__(self, scenario: Scenario) -> None:
        self._bar = progress_bar(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        )
        title, self._rounds = visible(scenario.strategy.name.rpartition(":")[2]), scenario.rounds
        self._task = self._bar.add_task(title, total=self._rounds, status="starting")
        self._score, self._refused, self._replies = "", 0, 0
        self._notes_told: set[str] = set()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def on_start(self, run: RunStart) -> None:
        self._report = run.folder / REPORT
        print_description(run.description)

    def on_round(self, record: RoundRecord) -> None:
        replies = [client for client in record.clients if not client.absent]
        self._replies += len(replies)
        self._refused += sum(one.refused for one in replies)
        if record.figures:
            self._score = f"{headline(record.figures)}  "
        status = f"{self._score}refused {self._refused} of {self._replies}"
        self._bar.update(self._task, completed=record.round, status=status)
        if record.note_code and record.note_code not in self._notes_told:
            self._notes_told.add(record.note_code)
            first = next((f" (first refusal: {one.reason})" for one in replies if one.reason), "")
            messages.print(f"round {record.round} left the model as it was: {record.note}{first}")
        if record.figures and not messages.is_terminal:
            messages.print(f"round {record.round}/{self._rounds}  {status}")

    def on_finish(self, summary: Record) -> None:
        self.__exit__()
        print_summary(summary, self._report)


def progress_bar(*columns: Any, shown: bool = True) -> Progress:
    """It shows only in a terminal."""
    hidden = not (shown and messages.is_terminal)
    return Progress(*columns, console=messages, disable=hidden, refresh_per_second=4)


def print_description(*descriptions: Mapping[str, str]) -> None:
    """Says what one run, or all the runs of a comparison, will do."""
    table = _two_columns()
    for topic in max(descriptions, key=len):
        lines = list(dict.fromkeys(one.get(topic, "none") for one in descriptions))
        more = [f"and {len(lines) - MOST_IDS} more"] * (len(lines) > MOST_IDS)
        table.add_row(topic, "\n".join(lines[:MOST_IDS] + more))
    messages.print(table, "", soft_wrap=False)


def headline(figures: Record, metric: str | None = None) -> str:
    """The leading metric, with its interval if it has one."""
    name = metric or leading_metric(figures)
    if figures.get(name) is None and "accuracy" in figures:  # as at a site that has one class
        return f"{METRICS[name].title} undefined, accuracy {figures['accuracy']:.1%}"
    shown, text = METRICS[name], f"{METRICS[name].title} {METRICS[name].text(figures.get(name))}"
    if interval := figures.get("interval"):
        text += f" (95%: {' to '.join(map(shown.text, interval))})"
    return text


def details(figures: Record) -> list[str]:
    """The other metrics, and the class that is found least often."""
    others = [name for name in METRICS if name in figures and name != leading_metric(figures)]
    texts = [f"{METRICS[name].title} {METRICS[name].text(figures[name])}" for name in others]
    lines = [", ".join(texts[start : start + 3]) for start in range(0, len(texts), 3)]
    if recall := figures.get("recall"):
        weakest = min(recall, key=recall.get)
        lines.append(f"lowest recall {recall[weakest]:.1%}, for class {weakest}")
    leading, classes = leading_metric(figures), figures.get("by_class", {})
    if values := {
        name: one[leading] for name, one in classes.items() if one.get(leading) is not None
    }:
        weakest, shown = min(values, key=values.__getitem__), METRICS[leading]
        lines.append(f"lowest {shown.title} {shown.text(values[weakest])}, for class {weakest}")
    for name, own in list(figures.get("by_output", {}).items())[:MOST_IDS]:
        lines.append(f"{name}: {headline(own, leading if leading in own else 'rmse')}")
    return lines


def print_summary(summary: Record, report: Path) -> None:
    names, metric = summary.get("names", {}), leading_metric(summary)

    def listed(clients: Iterable[int]) -> str:
        labels = [names.get(str(client), str(client)) for client in clients]
        more = f" and {len(labels) - MOST_IDS} more" if len(labels) > MOST_IDS else ""
        return ", ".join(labels[:MOST_IDS]) + more

    table = _two_columns()
    table.add_row("Test", headline(summary))
    for line in details(summary):
        table.add_row("", line)
    if old := summary.get("from_run"):
        table.add_row("Before", f"{headline(old)}, by {succession.whose(summary)}")
        table.add_row("Change", succession.change(summary))
    for name, title in [("backdoor_success", "Backdoor"), ("flip_success", "Flip")]:
        if name in summary:
            clean = summary["clean_model"][name]
            table.add_row(title, f"succeeds on {summary[name]:.1%}; on a clean model, {clean:.1%}")
    for number, line in enumerate(purification(summary)):
        table.add_row("" if number else "Purified", line)
    if "validation" in summary:
        table.add_row("Validation", headline(summary["validation"], metric))
    if summary.get("threshold") is not None:
        table.add_row("Threshold", f"{summary['threshold']:.3g}, chosen on held-out data")
    if "best_round" in summary and "models" not in summary:
        table.add_row(
            "Kept", f"the model of round {summary['best_round']}, the best on held-out data"
        )
    for name, model in list(summary.get("models", {}).items())[:MOST_IDS]:
        title = listed([int(name[5:])]) if name.startswith("site-") else name.capitalize()
        table.add_row(title, f"{headline(model, metric)}, {model['parameters']:,} parameters")
    for site in summary.get("sites", [])[:MOST_IDS]:
        table.add_row(
            f"Site {listed([site['id']])}", f"says {headline(site, metric)} on its own data"
        )
    if personal := summary.get("personal"):
        table.add_row("Personal", _personal(personal, metric))

    flagged, attackers = set(summary["flagged"]), set(summary.get("attackers", []))
    if attackers:
        caught = f"{len(flagged & attackers)} of {len(attackers)} attackers"
        table.add_row("Flagged", f"{caught}, and {len(flagged - attackers)} honest clients")
    if flagged or not attackers:
        table.add_row("" if attackers else "Flagged", listed(sorted(flagged)) or "nobody")
    if assistants := summary.get("tiers", {}).get("flagged_assistants"):
        table.add_row("", f"and assistant {', '.join(map(str, assistants))}")
    for client, reason in list(summary.get("evidence", {}).items())[:MOST_REASONS]:
        table.add_row("", f"{listed([int(client)])}: {reason}")
    for number, line in enumerate(trials.told(summary, names)):
        table.add_row("" if number else "Trials", line)
    if unproven := summary.get("unproven"):
        few = "the reference set, or their own data, is too small to tell"
        table.add_row("Unproven", f"{listed(unproven)}: {few}")
    if privacy := summary.get("privacy"):
        table.add_row("Privacy", _spending(privacy))
    if secure := summary.get("secure"):
        table.add_row("Secure", learnt(secure, summary["rounds"]))
    traffic = f"{decimal(summary['bytes_up'])} up, {decimal(summary['bytes_down'])} down"
    early = ", stopped early," * summary.get("stopped_early", False)
    table.add_row("Rounds", f"{summary['rounds']}{early} in {summary['seconds']:.1f} s, {traffic}")
    table.add_row("Model", f"sha256 {summary['model_sha256'][:16]}")
    table.add_row("Folder", str(report.parent))
    table.add_row("Report", str(report))
    for warning in summary.get("data_warnings", [])[:MOST_IDS]:
        table.add_row("Warning", warning, style="yellow")
    results.print(table, soft_wrap=False)


def _personal(facts: Record, metric: str) -> str:
    text = f"{len(facts['sha256']):,} of {facts['sites']:,} sites use a model of their own"
    if means := facts.get("held_out"):
        own, shared = (METRICS[metric].text(means[kind]) for kind in ("personal", "shared"))
        text += f"; mean held-out {METRICS[metric].title} {own}, and {shared} with the shared one"
    return text


def _spending(privacy: Record) -> str:
    spent = f"epsilon {privacy['epsilon']:.3g} at most, by the sites' own counts"
    return spent + "; only a rehearsal" * bool(privacy["rehearsal"])


def _two_columns() -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    return table
