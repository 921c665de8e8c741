"""Who may join a SuperLink: each member's id, name and public key."""

import re
import threading
from pathlib import Path

from pydantic import BaseModel, ConfigDict, NonNegativeInt, field_validator

from fedthorn.core.errors import InputError
from fedthorn.core.files import read_json
from fedthorn.core.kits.keys import (
    PublicKey,
    fingerprint,
    parse_public_key,
    public_key_text,
    write_file,
)
from fedthorn.core.log import Notify
from fedthorn.core.text import list_names

HELPER, HELPERS_NAME = 2**31 - 1, "helper"
"""Secure aggregation's helper joins as a member too, but is no client."""
_NAME = re.compile(r"(?![0-9]+$)\w[\w.-]{0,39}")


class Member(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    id: NonNegativeInt
    name: str
    # None once revoked. The id stays taken, so that no one inherits a member's record.
    key: str | None
    revoked_keys: tuple[str, ...] = ()

    @field_validator("key")
    @classmethod
    def _canonical(cls, key: str | None) -> str | None:
        return None if key is None else public_key_text(parse_public_key(key))

    @property
    def fingerprint(self) -> str | None:
        return None if self.key is None else fingerprint(parse_public_key(self.key))


class Roster(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    members: tuple[Member, ...] = ()

    @classmethod
    def read(cls, path: Path) -> "Roster":
        roster = read_json(path, cls)
        if "members" not in roster.model_fields_set:
            raise InputError(f"{path} is damaged: it has no list of members; copy it again")
        keys = [member.key for member in roster.active]
        ids = [member.id for member in roster.members]
        if len(set(keys)) < len(keys) or len(set(ids)) < len(ids):
            raise InputError(f"{path} gives two members the same key or id")
        return roster

    def write(self, path: Path) -> None:
        write_file(path, f"{self.model_dump_json(indent=2)}\n".encode())

    @property
    def active(self) -> list[Member]:
        return [member for member in self.members if member.key]

    @property
    def names(self) -> dict[int, str]:
        return {member.id: member.name for member in self.clients}

    @property
    def clients(self) -> list[Member]:
        return [member for member in self.members if member.id != HELPER]

    def find(self, name_or_id: str) -> Member:
        for member in self.members:
            if name_or_id.casefold() in (member.name.casefold(), str(member.id)):
                return member
        names = list_names([member.name for member in self.members])
        raise InputError(f"no client is called '{name_or_id}'; there are {names}")

    def with_new_member(self, name: str, key: PublicKey, number: int | None = None) -> "Roster":
        if not _NAME.fullmatch(name):
            raise InputError(
                f"'{name}' cannot be a client's name; use up to 40 letters, digits, '.', '_' "
                "and '-', and not digits alone"
            )
        if any(member.name.casefold() == name.casefold() for member in self.members):
            raise InputError(f"two clients cannot both be called '{name}'")
        member = Member(
            id=self.next_id if number is None else number, name=name, key=self._unused(key)
        )
        return Roster(members=(*self.members, member))

    def with_key(self, member: Member, key: PublicKey | None) -> "Roster":
        """Gives a member another key, or none. Its present key is revoked."""
        text = self._unused(key) if key else None
        revoked = (*member.revoked_keys, member.key) if member.key else member.revoked_keys
        changed = Member(id=member.id, name=member.name, key=text, revoked_keys=revoked)
        return Roster(members=tuple(changed if m.id == member.id else m for m in self.members))

    @property
    def next_id(self) -> int:
        return max((member.id for member in self.clients), default=-1) + 1

    def _unused(self, key: PublicKey) -> str:
        text = public_key_text(key)
        for member in self.members:
            if text == member.key or text in member.revoked_keys:
                tense = "is" if text == member.key else "was"
                raise InputError(f"that key {tense} {member.name}'s; each client needs a new one")
        return text


class RosterFile:
    """Follows a roster on disk, so that a running server sees additions and revocations."""

    def __init__(self, path: Path, notify: Notify) -> None:
        self._path = path
        self._notify = notify
        self._lock = threading.Lock()
        self._stamp = self._current_stamp()
        self._roster = Roster.read(path)
        if not self._roster.members:
            raise InputError(f"{path} lists no member, so nobody could join; copy it again")

    def __call__(self) -> Roster:
        with self._lock:
            if (stamp := self._current_stamp()) != self._stamp:
                self._stamp = stamp
                try:
                    self._roster = Roster.read(self._path)
                except InputError as error:
                    self._notify(f"keeping the last list of members: {error}")
            return self._roster

    def _current_stamp(self) -> tuple[int, int, int] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size


def usable_name(text: str) -> str:
    """The nearest name that a member can have, such as for a site that is named after its file."""
    name = re.sub(r"[^\w.-]+", "-", text)[:35]
    return name if _NAME.fullmatch(name) else f"site-{name}"
