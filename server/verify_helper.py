"""Checking the helper's record, and that the server's log tells the same story."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from fedthorn.core.audit import chain
from fedthorn.core.audit.chain import BrokenRecord
from fedthorn.core.kits.keys import public_key_text
from fedthorn.core.kits.kit import Kit
from fedthorn.server.records import Record
from fedthorn.server.verify import Audit


def check_helper(audit: Audit, folder: Path, kit: Kit) -> Iterator[str]:
    facts, elsewhere = _of_this_run(audit, folder, kit)
    asked = Counter((one["event"], one["round"]) for one in facts if "answer_sha256" in one)
    for (kind, number), times in asked.items():
        if times > 1:
            raise BrokenRecord(f"the helper answered twice to {kind} in round {number}")
    sums = {one["round"]: one["weights"] for one in facts if one["event"] == "sum"}
    for record in audit.folder.rounds():
        counted = {str(one.id) for one in record.clients if one.weight}
        counted = counted or {*map(str, record.trial.clients if record.trial else ())}
        if record.secure and record.secure.summed and record.round not in sums:
            raise BrokenRecord(f"the helper's record lacks the sum of round {record.round}")
        if counted and not counted >= sums.get(record.round, {}).keys():
            raise BrokenRecord(f"the sum of round {record.round} has other clients than the log")
    learnt = Counter[int]()
    for one in facts:
        learnt.update(dict.fromkeys(one["clients"], one["numbers"]) if "numbers" in one else {})
    declined = sum(one["event"] == "declined" for one in facts)
    yield f"The helper gave {len(sums):,} sums, one to a round, and declined {declined:,} times."
    yield f"It gave up to {max(learnt.values(), default=0):,} numbers of each site."
    if elsewhere:
        yield f"Its record also has {elsewhere:,} sums of other runs."


def _of_this_run(audit: Audit, folder: Path, kit: Kit) -> tuple[list[Record], int]:
    """Also how many sums it gave under other runs' names."""
    from fedthorn.core.secure.record import FILE, RUN, read_record

    first_line = audit.folder.audit_file.read_bytes().partition(b"\n")[0]
    ours, run, key, facts = chain.run_id_of(first_line), None, None, []
    elsewhere = 0
    for entry in read_record(folder / FILE):
        key, run = entry.facts.get("key", key), entry.facts.get(RUN, run)
        if run == ours:
            facts.append(dict(entry.facts))
        else:
            elsewhere += entry.kind == "sum"
    # The last signature covers the hashes of all entries before it.
    if key != public_key_text(kit.helper_key()):
        raise BrokenRecord(f"{folder / FILE} is not signed by this kit's helper")
    if not facts:
        raise BrokenRecord(f"{folder / FILE} says nothing of this run")
    return facts, elsewhere
