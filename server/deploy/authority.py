"""The folder of kits, and what its keeper can do with it: add, revoke, rekey and renew.

KITS/authority holds the CA's key and the files that every client gets. It goes to no one.
With two tiers, each assistant's devices have a CA of their own, in KITS/authority/assistant-N, so
that no assistant's certificate can pass for the server's.
"""

import json
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from filelock import FileLock

from fedthorn.core.errors import InputError
from fedthorn.core.kits import kit as files
from fedthorn.core.kits.address import Address, as_ip, parse_host
from fedthorn.core.kits.certificates import (
    CERTIFICATE_DAYS,
    Credentials,
    create_authority,
    issue_certificate,
)
from fedthorn.core.kits.keys import (
    PrivateKey,
    PublicKey,
    generate_key,
    private_key_bytes,
    write_file,
)
from fedthorn.core.kits.kit import Kit, Listener, Manifest, Uplink
from fedthorn.core.kits.roster import HELPER, HELPERS_NAME, Member, Roster

_CA_KEY = "ca.key"
_CLIENT_FILES = (
    *(files.CA_CERTIFICATE, files.ROOT_CERTIFICATE),
    *(files.SCENARIO, files.SCHEMA, files.WEIGHTS, files.PUBLIC, files.HELPER_KEY),
)


@dataclass(frozen=True)
class Authority:
    own: Kit
    server: Kit
    """The kit that hosts this authority's members: the server's, or an assistant's."""

    @classmethod
    def create(
        cls,
        folder: Path,
        address: Address,
        *,
        other_hosts: Sequence[str] = (),
        days: int = CERTIFICATE_DAYS,
        client_files: Mapping[str, bytes],
        server_files: Mapping[str, bytes],
        serves: str = "client",
    ) -> "Authority":
        """Starts a federation that has a server and no clients yet."""
        federation = secrets.token_hex(8)
        listener = Listener(address=str(address), serves=serves)
        manifest = Manifest(federation=federation, role="server", listener=listener)
        server = Kit.create(folder / "server", manifest)
        for name, content in server_files.items():
            # The server's scenario holds its secret seed and its defence.
            server.write(name, content, secret=name == files.SCENARIO)
        made = cls._found(folder / "authority", server, client_files)
        made.renew(other_hosts, days)
        server.write(files.ROOT_CERTIFICATE, made.own.ca_pem())
        return made

    def delegate(
        self, assistant: Member, address: Address, client_files: Mapping[str, bytes], days: int
    ) -> "Authority":
        """Makes an assistant the host of devices of its own."""
        kit = Kit.open(self.kit_folder(assistant), "assistant")
        listener = Listener(address=str(address))
        kit = Kit.create(kit.folder, kit.manifest.model_copy(update={"listener": listener}))
        root = {files.ROOT_CERTIFICATE: self.own.ca_pem()}
        made = self._found(self.own.folder / kit.folder.name, kit, {**client_files, **root})
        made.renew((), days)
        return made

    @classmethod
    def _found(cls, folder: Path, host: Kit, client_files: Mapping[str, bytes]) -> "Authority":
        federation = host.manifest.federation
        own = Kit.create(folder, Manifest(federation=federation, role="authority"))
        ca = create_authority(federation)
        own.write(_CA_KEY, ca.key_pem, secret=True)
        for name, content in {**client_files, files.CA_CERTIFICATE: ca.certificate_pem}.items():
            own.write(name, content)
        Roster().write(host.folder / files.ROSTER)
        return cls(own, host)

    @classmethod
    def open(cls, folder: Path) -> "Authority":
        for part in ("authority", "server"):
            if not (folder / part).is_dir():
                raise InputError(
                    f"{folder} has no folder '{part}'; give the --out of `fedthorn provision`"
                )
        own = Kit.open(folder / "authority", "authority")
        server = Kit.open(folder / "server", "server")
        if own.manifest.federation != server.manifest.federation:
            raise InputError(f"{own.folder} and {server.folder} are from different federations")
        return cls(own, server)

    def roster(self) -> Roster:
        return self.server.roster()

    def delegates(self) -> list["Authority"]:
        """The assistants' authorities, in the order of their ids."""
        if self.server.listener.serves != "assistant":
            return []
        kits = [Kit.open(self.kit_folder(member), "assistant") for member in self.roster().members]
        return [
            Authority(Kit.open(self.own.folder / kit.folder.name, "authority"), kit) for kit in kits
        ]

    def kit_folder(self, member: Member) -> Path:
        name = HELPERS_NAME if member.id == HELPER else f"{self.server.listener.serves}-{member.id}"
        return self.server.folder.parent / name

    def add_helper(self, key: PublicKey, terms: bytes) -> None:
        with _locked_roster(self.server) as file:
            roster = Roster.read(file).with_new_member(HELPERS_NAME, key, HELPER)
            self.own.write(files.HELPER_TERMS, terms)
            self._write_helper_kit(roster)
            _write_roster(roster, file)

    def add(
        self, applicants: Sequence[tuple[str, PublicKey | None]], ids: Sequence[int] = ()
    ) -> list[Member]:
        """Enrols members by name and site-made key. A key left out is made here."""
        with _locked_roster(self.server) as file:
            roster, made = Roster.read(file), []
            for (name, site_key), number in zip_longest(applicants, ids):
                private, public = _key_pair(site_key)
                roster = roster.with_new_member(name, public, number)
                made.append((roster.members[-1], private))
            for member, private in made:
                self._write_client_kit(member, private)
            _write_roster(roster, file)
        return [member for member, _ in made]

    def add_client(self, name: str, site_key: PublicKey | None) -> tuple["Authority", Member]:
        """One more client, under the server or under the assistant whose turn it is."""
        if not (delegates := self.delegates()):
            return self, self.add([(name, site_key)])[0]
        rosters = [one.roster() for one in (self, *delegates)]
        if name.casefold() in {m.name.casefold() for roster in rosters for m in roster.members}:
            raise InputError(f"two clients cannot both be called '{name}'")
        number = max(roster.next_id for roster in rosters[1:])
        host = delegates[number % len(delegates)]
        (member,) = host.add([(name, site_key)], [number])
        self.list_devices()
        return host, member

    def list_devices(self) -> None:
        """Tells a two-tier server the names of the devices, which are not its own members."""
        names = {m.id: m.name for one in self.delegates() for m in one.roster().members}
        self.server.write(files.DEVICE_NAMES, json.dumps(names, indent=2).encode())

    def over(self, name_or_id: str) -> "Authority":
        """The authority that this client or assistant is a member of."""
        tiers = {one.server.folder: one for one in (self, *self.delegates())}
        return tiers[host_of([one.server for one in tiers.values()], name_or_id).folder]

    def rekey(self, name_or_id: str, site_key: PublicKey | None) -> Member:
        """Gives a member a new key under its old id, and revokes the key that it had."""
        with _locked_roster(self.server) as file:
            private, public = _key_pair(site_key)
            roster = Roster.read(file)
            roster = roster.with_key(roster.find(name_or_id), public)
            if (member := roster.find(name_or_id)).id != HELPER:
                self._write_client_kit(member, private)
            elif site_key:
                self._write_helper_kit(roster)
            else:
                raise InputError("the helper makes its own key; give its .pub with --public-key")
            _write_roster(roster, file)
        return member

    def renew(self, other_hosts: Sequence[str] = (), days: int = CERTIFICATE_DAYS) -> Credentials:
        """A new certificate and key for the server. Clients trust the CA, so their kits stand."""
        try:
            covered = read_credentials(self.server).hosts
        except InputError:  # there is none yet, or it is lost or damaged, which this cures
            covered = []
        host = Address.parse(self.server.listener.address).host
        ca = read_credentials(self.own, files.CA_CERTIFICATE, _CA_KEY)
        hosts = [_reachable(one) for one in (host, *covered, *other_hosts)]
        credentials = issue_certificate(ca, hosts, days)
        self.server.write(files.CERTIFICATE_KEY, credentials.key_pem, secret=True)
        self.server.write(files.CERTIFICATE, credentials.certificate_pem)
        return credentials

    def _write_helper_kit(self, roster: Roster) -> None:
        """Also puts the helper's key into every kit that is at hand."""
        helper, federation = roster.find(str(HELPER)), self.own.manifest.federation
        uplink = Uplink(address=self.server.listener.address, id=HELPER, name=helper.name)
        manifest = Manifest(federation=federation, role="helper", uplink=uplink)
        kit = Kit.create(self.kit_folder(helper), manifest)
        for name in (files.CA_CERTIFICATE, files.HELPER_TERMS):
            kit.write(name, self.own.read(name))
        for folder in (self.own.folder, self.server.folder, *map(self.kit_folder, roster.members)):
            if folder.is_dir():
                write_file(folder / files.HELPER_KEY, f"{helper.key}\n".encode())

    def _write_client_kit(self, member: Member, key: PrivateKey | None) -> None:
        uplink = Uplink(address=self.server.listener.address, id=member.id, name=member.name)
        folder, role = self.kit_folder(member), self.server.listener.serves
        if (folder / files.ROSTER).exists():  # an assistant's, which must keep its listener
            kit = Kit.open(folder, role)
        else:
            federation = self.own.manifest.federation
            kit = Kit.create(folder, Manifest(federation=federation, role=role, uplink=uplink))
        for name in _CLIENT_FILES:
            # A kit that is only rekeyed keeps its files, and with them its part in a drill.
            if (self.own.folder / name).exists() and not (kit.folder / name).exists():
                shutil.copyfile(self.own.folder / name, kit.folder / name)
        if key:
            kit.write(files.NODE_KEY, private_key_bytes(key), secret=True)
        else:
            (kit.folder / files.NODE_KEY).unlink(missing_ok=True)


@contextmanager
def _locked_roster(server: Kit) -> Iterator[Path]:
    """The lock keeps one edit from undoing another."""
    path = server.folder / files.ROSTER
    try:
        held = FileLock(path.with_name(f".{path.name}.lock")).acquire()
    except OSError as error:
        raise InputError(f"cannot write to {server.folder}: {error.strerror}") from None
    with held:
        yield path


def _write_roster(roster: Roster, file: Path) -> None:
    """The helper has a copy of its own, which counts once its operator has taken it over."""
    roster.write(file)
    if helper := helper_kit_beside(file.parent):
        roster.write(helper / files.ROSTER)


def helper_kit_beside(server: Path) -> Path | None:
    folder, ours = server.parent / HELPERS_NAME, Kit.open(server, "server", "assistant").manifest
    if (folder / files.MANIFEST).exists() and (server / files.HELPER_KEY).exists():
        return folder if Kit.open(folder, "helper").manifest.federation == ours.federation else None
    return None


def open_hosts(folder: Path) -> list[Kit]:
    """The kits that have members, given one of them or the folder of all kits."""
    if not (folder / "server").is_dir():
        return [Kit.open(folder, "server", "assistant")]
    assistants = [Kit.open(path, "assistant") for path in folder.glob("assistant-*")]
    return [Kit.open(folder / "server", "server"), *sorted(assistants, key=lambda k: k.uplink.id)]


def host_of(hosts: Sequence[Kit], name_or_id: str) -> Kit:
    """The server comes first in `hosts` and is asked last: a bare number means a client."""
    for host in hosts[1:]:
        with suppress(InputError):
            host.roster().find(name_or_id)
            return host
    return hosts[0]


def revoke(server: Kit, name_or_id: str) -> Member:
    """Needs no CA, so it can be done on the server's machine."""
    with _locked_roster(server) as file:
        roster = Roster.read(file)
        _write_roster(roster.with_key(member := roster.find(name_or_id), None), file)
    return member


def read_credentials(
    kit: Kit, certificate: str = files.CERTIFICATE, key: str = files.CERTIFICATE_KEY
) -> Credentials:
    return Credentials.parse(kit.read(certificate), kit.read(key), source=str(kit.folder))


def _key_pair(site_key: PublicKey | None) -> tuple[PrivateKey | None, PublicKey]:
    if site_key:
        return None, site_key
    key = generate_key()
    return key, key.public_key()


def _reachable(host: str) -> str:
    if (ip := as_ip(host)) and ip.is_unspecified:
        raise InputError(
            f"clients cannot connect to {host}; give the name or address that they use"
        )
    return parse_host(host)
