"""A kit: the folder that one party of a federation is given.

`kit.json` says what the party does. With an `uplink` it joins a SuperLink; with a `listener` it
hosts one. A client has the first, the server the second, and a FedTA assistant has both.
"""

from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from pydantic import BaseModel, ConfigDict, NonNegativeInt

from fedthorn.core.config.limits import MAX_SETTINGS_BYTES
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.files import read_file, read_json
from fedthorn.core.kits.keys import PublicKey, read_public_key, write_file
from fedthorn.core.kits.roster import Roster

KIT_FORMAT = 3
"""Formats 1 and 2 have a schema of format 1 and fewer keys, and format 1 has no root.pem."""

MANIFEST = "kit.json"
SCENARIO = "scenario.toml"
SCHEMA = "schema.json"
WEIGHTS = "weights.safetensors"
CA_CERTIFICATE = "ca.pem"  # with an uplink
ROOT_CERTIFICATE = "root.pem"  # the server's CA, in the kits that have no uplink to the server
NODE_KEY = "node.key"  # with an uplink, unless the site made its own
CERTIFICATE = "server.pem"  # with a listener, as are the next two
CERTIFICATE_KEY = "server.key"
ROSTER = "members.json"
PUBLIC = "public.npz"  # an assistant's
HELPER_KEY = "helper.pub"  # in every kit of a federation with secure aggregation
HELPER_TERMS = "limits.json"  # the helper's, which also has its own ROSTER
DEVICE_NAMES = "devices.json"  # a two-tier server's, whose members are the assistants


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class _Versioned(BaseModel):
    format: int


class Uplink(_Section):
    address: str
    id: NonNegativeInt
    name: str


class Listener(_Section):
    address: str
    serves: str = "client"
    """The role of its members."""


class Manifest(_Section):
    format: int = KIT_FORMAT
    federation: str
    role: str
    uplink: Uplink | None = None
    listener: Listener | None = None


@dataclass(frozen=True)
class Kit:
    folder: Path
    manifest: Manifest

    @classmethod
    def create(cls, folder: Path, manifest: Manifest) -> "Kit":
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make {folder}: {error.strerror}") from None
        text = manifest.model_dump_json(indent=2, exclude_none=True)
        write_file(folder / MANIFEST, f"{text}\n".encode())
        return cls(folder, manifest)

    @classmethod
    def open(cls, folder: Path, role: str, *other_roles: str) -> "Kit":
        manifest = _read_manifest(folder, role)
        if manifest.role not in (role, *other_roles):
            raise InputError(f"{folder} is the {manifest.role}'s kit, not the {role}'s")
        return cls(folder, manifest)

    @property
    def uplink(self) -> Uplink:
        if self.manifest.uplink is None:
            raise InputError(f"{self.folder / MANIFEST} names no server to join")
        return self.manifest.uplink

    @property
    def listener(self) -> Listener:
        if self.manifest.listener is None:
            raise InputError(f"{self.folder / MANIFEST} names no address to listen on")
        return self.manifest.listener

    def read(self, name: str) -> bytes:
        return read_file(self.folder / name)

    def schema(self) -> Schema:
        return read_json(self.folder / SCHEMA, Schema)

    def roster(self) -> Roster:
        return Roster.read(self.folder / ROSTER)

    def helper_key(self) -> PublicKey:
        return read_public_key(self.folder / HELPER_KEY)

    def root(self) -> x509.Certificate:
        """The CA of the federation's server."""
        for name in (ROOT_CERTIFICATE, CA_CERTIFICATE):
            if (self.folder / name).exists():
                return x509.load_pem_x509_certificate(self.ca_pem(name))
        raise InputError(f"{self.folder} holds no CA; give a client's kit, or the authority's")

    def ca_pem(self, name: str = CA_CERTIFICATE) -> bytes:
        pem = self.read(name)
        try:
            return x509.load_pem_x509_certificate(pem).public_bytes(Encoding.PEM)
        except ValueError:
            raise InputError(f"{self.folder / name} is damaged; copy the kit again") from None

    def write(self, name: str, content: bytes, *, secret: bool = False) -> None:
        write_file(self.folder / name, content, secret=secret)


def _read_manifest(folder: Path, role: str) -> Manifest:
    path = folder / MANIFEST
    try:
        if not path.exists():
            inside = sorted(folder.glob(f"{role}*/{MANIFEST}"))
            hint = f"try {inside[0].parent}" if inside else "`fedthorn provision` makes kits"
            raise InputError(f"{folder} is not a kit: it has no {MANIFEST}; {hint}")
        if (found := read_json(path, _Versioned, MAX_SETTINGS_BYTES).format) > KIT_FORMAT:
            raise InputError(
                f"{folder} is a kit of format {found}, and this version of FedThorn "
                f"reads up to format {KIT_FORMAT}; install the version that made the kit"
            )
        return read_json(path, Manifest)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
