"""The folder of kits, and what its keeper can do with it: add, revoke, rekey and renew.

KITS/authority holds the CA's key and the files that every client gets. It goes to no one.
"""

import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from fedthorn.core import kit as files
from fedthorn.core.address import Address, as_ip, parse_host
from fedthorn.core.errors import InputError
from fedthorn.core.keys import PrivateKey, PublicKey, generate_key, private_key_bytes
from fedthorn.core.kit import Kit, Listener, Manifest, Uplink
from fedthorn.server.deploy.certificates import (
    CERTIFICATE_DAYS,
    Credentials,
    create_authority,
    issue_certificate,
)
from fedthorn.server.deploy.roster import Member, Roster

_CA_KEY = "ca.key"
_CLIENT_FILES = (files.CA_CERTIFICATE, files.SCENARIO, files.SCHEMA, files.WEIGHTS)


@dataclass(frozen=True)
class Authority:
    folder: Path
    own: Kit
    server: Kit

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
    ) -> "Authority":
        """Starts a federation that has a server and no clients yet."""
        federation = secrets.token_hex(8)
        own = _new_kit(folder / "authority", Manifest(federation=federation, role="authority"))
        ca = create_authority(federation)
        own.write(_CA_KEY, ca.key_pem, secret=True)
        for name, content in {**client_files, files.CA_CERTIFICATE: ca.certificate_pem}.items():
            own.write(name, content)
        listener = Listener(address=str(address))
        server = _new_kit(
            folder / "server", Manifest(federation=federation, role="server", listener=listener)
        )
        for name, content in server_files.items():
            # The server's scenario holds its secret seed and its defence.
            server.write(name, content, secret=name == files.SCENARIO)
        Roster().write(server.folder / files.ROSTER)
        authority = cls(folder, own, server)
        authority._certify([address.host, *other_hosts], days)
        return authority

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
        return cls(folder, own, server)

    def roster(self) -> Roster:
        return Roster.read(self.server.folder / files.ROSTER)

    def kit_folder(self, member: Member) -> Path:
        return self.folder / f"client-{member.id}"

    def add(self, applicants: Sequence[tuple[str, PublicKey | None]]) -> list[Member]:
        """Enrols clients by name and site-made key. A key left out is made here."""
        with editing_roster(self.server) as edit:
            made = []
            for name, site_key in applicants:
                private, public = _key_pair(site_key)
                edit.roster = edit.roster.with_new_member(name, public)
                made.append((edit.roster.members[-1], private))
            for member, private in made:
                self._write_client_kit(member, private)
        return [member for member, _ in made]

    def rekey(self, name_or_id: str, site_key: PublicKey | None) -> Member:
        """Gives a client a new key under its old id, and revokes the key that it had."""
        with editing_roster(self.server) as edit:
            private, public = _key_pair(site_key)
            edit.roster = edit.roster.with_key(edit.roster.find(name_or_id), public)
            member = edit.roster.find(name_or_id)
            self._write_client_kit(member, private)
        return member

    def renew(self, other_hosts: Sequence[str] = (), days: int = CERTIFICATE_DAYS) -> Credentials:
        """A new certificate and key for the server. Clients trust the CA, so their kits stand."""
        try:
            covered = read_credentials(self.server).hosts
        except InputError:  # Renewal is also the cure for a lost or damaged certificate.
            covered = []
        host = Address.parse(self.server.listener.address).host
        return self._certify([host, *covered, *other_hosts], days)

    def _certify(self, hosts: Sequence[str], days: int) -> Credentials:
        ca = Credentials.parse(
            self.own.read(files.CA_CERTIFICATE), self.own.read(_CA_KEY), source=str(self.own.folder)
        )
        credentials = issue_certificate(ca, [_reachable(host) for host in hosts], days)
        self.server.write(files.CERTIFICATE_KEY, credentials.key_pem, secret=True)
        self.server.write(files.CERTIFICATE, credentials.certificate_pem)
        return credentials

    def _write_client_kit(self, member: Member, key: PrivateKey | None) -> None:
        uplink = Uplink(address=self.server.listener.address, id=member.id, name=member.name)
        manifest = Manifest(federation=self.own.manifest.federation, role="client", uplink=uplink)
        kit = _new_kit(self.kit_folder(member), manifest)
        for name in _CLIENT_FILES:
            # A kit that is only rekeyed keeps its files, and with them its part in a drill.
            if (self.own.folder / name).exists() and not (kit.folder / name).exists():
                shutil.copyfile(self.own.folder / name, kit.folder / name)
        if key:
            kit.write(files.NODE_KEY, private_key_bytes(key), secret=True)
        else:
            (kit.folder / files.NODE_KEY).unlink(missing_ok=True)


@dataclass
class RosterEdit:
    roster: Roster


@contextmanager
def editing_roster(server: Kit) -> Iterator[RosterEdit]:
    """Saves the roster if the block succeeds. The lock keeps one edit from undoing another."""
    path = server.folder / files.ROSTER
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire()
    except OSError as error:
        raise InputError(f"cannot write to {server.folder}: {error.strerror}") from None
    try:
        edit = RosterEdit(Roster.read(path))
        yield edit
        edit.roster.write(path)
    finally:
        lock.release()


def open_server_kit(folder: Path) -> Kit:
    """The server's kit, given itself or the folder of all kits."""
    return Kit.open(folder / "server" if (folder / "server").is_dir() else folder, "server")


def revoke(server: Kit, name_or_id: str) -> Member:
    """Needs no CA, so it can be done on the server's machine."""
    with editing_roster(server) as edit:
        member = edit.roster.find(name_or_id)
        edit.roster = edit.roster.with_key(member, None)
    return member


def read_credentials(kit: Kit) -> Credentials:
    return Credentials.parse(
        kit.read(files.CERTIFICATE), kit.read(files.CERTIFICATE_KEY), source=str(kit.folder)
    )


def _new_kit(folder: Path, manifest: Manifest) -> Kit:
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make {folder}: {error.strerror}") from None
    kit = Kit(folder, manifest)
    kit.write_manifest()
    return kit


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
