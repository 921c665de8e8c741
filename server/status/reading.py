"""The status of any folder. It names the files itself, since their usual readers load slowly."""

import mmap
import os
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

from pydantic import BaseModel, ConfigDict, PositiveInt, TypeAdapter, ValidationError

from fedthorn.core.config.toml_text import read_toml
from fedthorn.core.errors import InputError
from fedthorn.core.files import last_line, parse_json, read_json
from fedthorn.core.status.roll import Roll
from fedthorn.core.status.snapshot import Answer, Runs, SiteStatus, State, Status
from fedthorn.core.status.watcher import read_published
from fedthorn.core.wire.outcomes import FLAGGED, UNPROVEN
from fedthorn.server.records import ROUND_LINE, Roster, RoundRecord, SummaryKeys
from fedthorn.server.status.watcher import after_round, final_score

SCENARIO, ROSTER, ROUNDS, SUMMARY = "scenario.toml", "clients.json", "rounds.jsonl", "summary.json"
RECEIPTS, COMPARISON, KIT = "receipts.jsonl", "comparison.json", "kit.json"
PARTIES = ("site", "assistant", "helper")
RECENT_BYTES = 4 << 20
"""How much of its rounds is read of a run that kept no status."""


def status_of(folder: Path) -> Status:
    try:
        if not folder.is_dir():
            raise InputError(f"{folder} {'is a file' if folder.exists() else 'does not exist'}")
        published = read_published(folder)
        if (folder / COMPARISON).exists():
            return _of_comparison(folder, published)
        if (folder / ROUNDS).exists():
            return _caught_up(published, folder) if published else _of_stored_run(folder)
        if published and published.role in PARTIES:  # `rm FOLDER/*` leaves the status of a run
            return published
        if (folder / RECEIPTS).exists():
            return _of_stored_site(folder)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or folder}: {error.strerror}") from None
    what = "is a kit" if (folder / KIT).exists() else "holds no run, or none that has begun yet"
    raise InputError(f"{folder} {what}; name the folder that was given as --out")


class _Part(BaseModel):
    """The keys of a file that are needed here."""

    model_config = ConfigDict(frozen=True)


class _Federation(_Part):
    clients: int


class _Privacy(_Part):
    epsilon: float | None = None
    sites: dict[int, float] = {}


class _Scenario(_Part):
    rounds: int
    evaluate_every: PositiveInt
    federation: _Federation
    privacy: _Privacy = _Privacy()


class _Verdicts(SummaryKeys):
    flagged: list[int] = []
    unproven: list[int] = []
    privacy: _Privacy = _Privacy()


class _Receipt(_Part):
    site: int
    round: int
    sent: str | None = None


class _SiteSummary(_Part):
    flagged: bool = False
    privacy: _Privacy = _Privacy()


class _Cell(_Part):
    folder: str
    error: str | None = None


class _Comparison(_Part):
    cells: list[_Cell]


def _caught_up(status: Status, folder: Path) -> Status:
    """A signal may come between the saving of a round and the status that tells of it."""
    line = last_line(folder / ROUNDS) if status.state in ("stopped", "dead") else None
    return replace(status, round=_record(line, folder).round) if line else status


def _of_comparison(folder: Path, published: Status | None) -> Status:
    errors = {cell.folder: cell.error for cell in read_json(folder / COMPARISON, _Comparison).cells}
    finished = sum(not error and (folder / run / SUMMARY).exists() for run, error in errors.items())
    failures = [f"{run}: {error}" for run, error in errors.items() if error]
    runs = Runs(len(errors), finished, len(failures))
    status = published or Status("comparison", _state(finished + runs.failed == runs.planned))
    if status.state == "finished" and failures:
        status = replace(status, state="failed", error=failures[0])
    return replace(status, runs=status.runs or runs)


def _of_stored_run(folder: Path) -> Status:
    try:
        scenario = _Scenario.model_validate(read_toml(folder / SCENARIO))
    except ValidationError:
        raise InputError(f"{folder / SCENARIO} is damaged: it is no complete scenario") from None
    roster, roll = read_json(folder / ROSTER, Roster), Roll()
    summary = read_json(folder / SUMMARY, _Verdicts) if (folder / SUMMARY).exists() else None
    status = Status(
        "simulation" if roster.simulated else "server",
        _state(summary is not None),
        rounds=scenario.rounds,
        clients=scenario.federation.clients,
        epsilon_limit=scenario.privacy.epsilon,
    )
    records = _recent_rounds(folder, scenario.evaluate_every)
    for record in records:
        status = after_round(status, roll, record, None)
    told_of = [*summary.flagged, *summary.unproven, *summary.privacy.sites] if summary else []
    sites = roll.sites({number: str(number) for number in told_of} | roster.names)
    if len(records) < status.round:
        sites = [replace(site, updates=None, refusals=None) for site in sites]
    status = replace(status, sites=sites)
    return _with_summary(status, summary) if summary else status


def _with_summary(status: Status, summary: _Verdicts) -> Status:
    """It goes by all the rounds, and so overrules the recent ones."""
    standings = dict.fromkeys(summary.unproven, UNPROVEN) | dict.fromkeys(summary.flagged, FLAGGED)

    def settled(site: SiteStatus) -> SiteStatus:
        recent = None if site.standing == FLAGGED else site.standing
        epsilon = summary.privacy.sites.get(site.id, site.epsilon)
        return replace(site, standing=standings.get(site.id, recent), epsilon=epsilon)

    sites = [settled(site) if site.role == "site" else site for site in status.sites]
    return replace(status, score=final_score(summary.model_dump()), sites=sites)


def _recent_rounds(folder: Path, evaluate_every: int) -> list[RoundRecord]:
    """In order, and with the last one that was evaluated."""
    records, size = list[RoundRecord](), 0
    with closing(_lines_backwards(folder / ROUNDS)) as lines:
        while size < RECENT_BYTES and (line := next(lines, None)) is not None:
            records.append(_record(line, folder))
            size += len(line)
        if records and not any(one.figures for one in records):
            earlier = records[-1].round - 1
            if earlier >= evaluate_every:
                skipped = earlier % evaluate_every
                records += [_record(one, folder) for one in islice(lines, skipped, skipped + 1)]
    return records[::-1]


def _of_stored_site(folder: Path) -> Status:
    is_finished, adapter = (folder / SUMMARY).exists(), TypeAdapter(_Receipt)
    status, sent, last = Status("site", _state(is_finished)), None, None
    for line in _lines_backwards(folder / RECEIPTS):
        receipt = parse_json(line, adapter, str(folder / RECEIPTS))
        last = last or receipt
        if receipt.sent:
            sent = Answer(receipt.round)
            break
    if last is None:
        return status
    summary = read_json(folder / SUMMARY, _SiteSummary) if is_finished else _SiteSummary()
    site = SiteStatus(
        "site",
        last.site,
        str(last.site),
        standing=FLAGGED if summary.flagged else None,
        last_answer=sent,
        epsilon=summary.privacy.epsilon,
    )
    return replace(status, round=last.round, sites=[site])


def _state(is_finished: bool) -> State:
    """Without a status, nothing says whether a process is still at work."""
    return "finished" if is_finished else "unfinished"


def _record(line: bytes, folder: Path) -> RoundRecord:
    return parse_json(line, ROUND_LINE, str(folder / ROUNDS))


def _lines_backwards(path: Path) -> Generator[bytes, None, None]:
    """Only whole ones."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                end = content.rfind(b"\n")
                while end >= 0:
                    start = content.rfind(b"\n", 0, end)
                    yield content[start + 1 : end]
                    end = start
