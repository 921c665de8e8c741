"""Checking a run folder, and a site's receipts, against the audit log. It imports nobody's code."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError

from fedthorn.core.audit.chain import CLOSE, ROUND, START, BrokenRecord, Entry, read_entries
from fedthorn.core.audit.receipts import Receipt, model_files, read_receipts, refuse_site_folder
from fedthorn.core.checksums import file_sha256, saved_shared_sha256
from fedthorn.core.errors import InputError
from fedthorn.core.kits.kit import Kit
from fedthorn.core.text import list_names
from fedthorn.server.records import Record
from fedthorn.server.run_folder import RunFolder


@dataclass(frozen=True)
class Audit:
    """A log whose chain and signatures hold. A check says what held, or raises `BrokenRecord`."""

    folder: RunFolder
    entries: Sequence[Entry]

    @classmethod
    def read(cls, folder: RunFolder, kit: Kit) -> "Audit":
        if not folder.audit_file.exists():
            refuse_site_folder(folder.path, "give the server's folder, and this one with --site")
            raise InputError(
                f"{folder.path} has no {folder.audit_file.name}. The server of a deployed run "
                "writes one, since FedThorn 0.2; a simulation and `purify` do not"
            )
        entries = list(read_entries(folder.audit_file, kit.root()))
        if not entries or entries[-1].kind != CLOSE:
            raise BrokenRecord(
                f"{folder.audit_file} has no closing entry: the run has not finished, "
                "or the end of the log was cut off"
            )
        return cls(folder, entries)

    def check_log(self) -> Iterator[str]:
        first, last, starts = self.entries[0].facts, self.entries[-1].facts, self._of(START)
        done = first["rounds_done"]
        logged = {one["round"] for one in self._of(ROUND)}
        if missing := {*range(done + 1, last["rounds"] + 1)} - logged:
            raise BrokenRecord(f"{self.folder.audit_file} lacks round {min(missing)}")
        certificates = len({one["certificate"] for one in starts})
        yield f"The log's {len(self.entries):,} entries are whole."
        yield f"It runs from {first['time']} to {last['time']}."
        yield f"Rounds: {last['rounds']}. Resumes: {len(starts) - 1}. Certificates: {certificates}."
        if done:
            yield f"The log begins after round {done}, and says nothing of the rounds before."
        yield f"Its last hash is {self.entries[-1].sha256}."

    def check_files(self) -> Iterator[str]:
        folder, signed = self.folder, self.entries[-1].facts["files"]
        found = {str(one.relative_to(folder.path)): one for one in folder.audited_files()}
        for name in sorted(signed.keys() | found.keys()):
            if name not in found or not found[name].is_file():
                raise BrokenRecord(f"{folder.path / name} is missing")
            if file_sha256(found[name]) != signed.get(name):
                raise BrokenRecord(f"{folder.path / name} is not a file that the server signed")
        given = self.entries[-1].facts["sites_get"]
        if _model_sha256(folder.path / given["file"]) != given["sha256"]:
            raise BrokenRecord(f"the sites were given another model than {given['file']}")
        yield f"The {len(signed)} files are those that the server signed."

    def check_site(self, site: Path) -> Iterator[str]:
        receipts, hashes = read_receipts(site), {one.sha256 for one in self.entries}
        if not (heard := [one for one in receipts if one.head]):
            raise BrokenRecord(f"{site} holds no hash of the log, so nothing ties it to this run")
        for receipt in heard:
            if receipt.head not in hashes:
                raise BrokenRecord(
                    f"the log lacks the entry that {site} was given after round {receipt.round}: "
                    "it was rewritten, or is of another run"
                )
        yield from self._check_uploads(site, receipts)
        if not (last := next((one for one in reversed(heard) if one.files), None)):
            yield "The site has not received the final model."
            return
        own, given, written = RunFolder(site), self.entries[-1].facts["sites_get"], last.files or {}
        for name, _ in sorted(written.items() ^ model_files(site).items()):
            raise BrokenRecord(f"{site / name} is not as the site wrote it")
        held = _model_sha256(own.model_file()), own.summary().get("threshold")
        if held != (given["sha256"], given["threshold"]):
            raise BrokenRecord(
                f"{own.model_file()}, from round {last.round}, is not the model that the log ends "
                "on. If the run went on after that, the site must fetch the new one"
            )
        if own.schema() != self.folder.schema():
            raise BrokenRecord(f"{own.schema_file} is not the run's schema")
        yield f"The site's model is the one that the server signed after round {last.round}."

    def _check_uploads(self, site: Path, receipts: Sequence[Receipt]) -> Iterator[str]:
        sent: dict[int, set[str]] = defaultdict(set)
        for receipt in receipts:
            if receipt.sent:
                sent[receipt.round].add(receipt.sent)
        logged, first = set(), self.entries[0].facts["rounds_done"]
        is_late_used = self.entries[0].facts["settings"].get("federation.late") == "use"
        sent_in = {digest: number for number, digests in sent.items() for digest in digests}
        for facts in self._of(ROUND):
            for upload in facts["devices" if "devices" in facts else "uploads"]:
                if upload["id"] == receipts[0].site and (digest := upload["sha256"]):
                    came_late = is_late_used and sent_in.get(digest, math.inf) < facts["round"]
                    if not (digest in sent[facts["round"]] or came_late):
                        raise BrokenRecord(
                            f"in round {facts['round']} the log has an update of this site's "
                            f"that is not among the receipts in {site}"
                        )
                    logged.add(digest)
        yield f"The log's {len(logged):,} updates from this site are those that it sent."
        if lost := [str(n) for n in sorted(sent) if n > first and sent[n] - logged]:
            yield f"It lacks what the site sent in round {list_names(lost)}, as if it came late."

    def _of(self, kind: str) -> list[Record]:
        return [dict(one.facts) for one in self.entries if one.kind == kind]


def _model_sha256(file: Path) -> str | None:
    try:
        return saved_shared_sha256(file)
    except (SafetensorError, OSError):
        return None
