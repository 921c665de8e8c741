"""Node keys: ECDSA P-384 in OpenSSH format, the kind that Flower authenticates with."""

import base64
import hashlib
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedthorn.core.errors import InputError
from fedthorn.core.files import WriteError, read_file, replace_file

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey


def generate_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def private_key_bytes(key: PrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.OpenSSH,
        serialization.NoEncryption(),
    )


def public_key_text(key: PublicKey) -> str:
    """The one-line form, as in a `.pub` file but without a comment."""
    return key.public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    ).decode()


def fingerprint(key: PublicKey) -> str:
    """What `ssh-keygen -l` prints for this key, so that two people can compare it by phone."""
    digest = hashlib.sha256(base64.b64decode(public_key_text(key).split()[1])).digest()
    return "SHA256:" + base64.b64encode(digest).decode().rstrip("=")


def parse_public_key(text: str) -> PublicKey:
    """Raises ValueError for anything but a P-384 public key."""
    try:
        key = serialization.load_ssh_public_key(text.strip().encode())
    except UnsupportedAlgorithm as error:
        raise ValueError(str(error)) from error
    if not isinstance(key, PublicKey) or not isinstance(key.curve, ec.SECP384R1):
        raise ValueError("not an ECDSA P-384 key")
    return key


def read_public_key(path: Path) -> PublicKey:
    content = read_file(path)
    if b"PRIVATE KEY" in content:
        raise InputError(f"{path} is a private key, which stays at its site; give the .pub file")
    try:
        return parse_public_key(content.decode())
    except ValueError:
        raise InputError(
            f"{path} is not an ECDSA P-384 public key in OpenSSH format; "
            "make one with `fedthorn keygen`"
        ) from None


def read_private_key(path: Path) -> PrivateKey:
    try:
        key = serialization.load_ssh_private_key(read_file(path), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, PrivateKey) or not isinstance(key.curve, ec.SECP384R1):
        raise InputError(
            f"{path} is not an ECDSA P-384 private key in OpenSSH format without a passphrase"
        )
    return key


def write_key_pair(path: Path) -> PublicKey:
    """Makes a key at `path`, and its public half at `path.pub`."""
    public_path = path.with_name(path.name + ".pub")
    for existing in (path, public_path):
        if existing.exists():
            raise InputError(f"{existing} exists already; a key is never overwritten")
    key = generate_key()
    write_file(path, private_key_bytes(key), secret=True)
    write_file(public_path, f"{public_key_text(key.public_key())}\n".encode())
    return key.public_key()


def write_file(path: Path, content: bytes, *, secret: bool = False) -> None:
    """Replaces `path` atomically. A secret is never readable by others, even for a moment."""
    try:
        replace_file(path, content, 0o600 if secret else 0o644)
    except WriteError as error:
        raise InputError(str(error)) from None
