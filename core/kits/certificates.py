"""The federation's private certificate authority."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedthorn.core.errors import InputError
from fedthorn.core.kits.address import as_ip
from fedthorn.core.kits.keys import PrivateKey, generate_key
from fedthorn.core.log import log

_AUTHORITY = "FedThorn federation"
AUTHORITY_DAYS = 3650
CERTIFICATE_DAYS = 365
# A client whose clock is behind should hear about its clock, not about the certificate.
_BACKDATING = timedelta(days=2)


@dataclass(frozen=True)
class Credentials:
    """A certificate with its private key."""

    certificate: x509.Certificate
    key: PrivateKey

    @classmethod
    def parse(cls, certificate_pem: bytes, key_pem: bytes, *, source: str) -> "Credentials":
        try:
            certificate = x509.load_pem_x509_certificate(certificate_pem)
            key = serialization.load_pem_private_key(key_pem, password=None)
        except (ValueError, TypeError):
            raise InputError(f"the certificate or its key in {source} is damaged") from None
        if not isinstance(key, PrivateKey) or key.public_key() != certificate.public_key():
            raise InputError(f"the certificate and the key in {source} do not belong together")
        return cls(certificate, key)

    @property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    @property
    def key_pem(self) -> bytes:
        return self.key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )

    @property
    def hosts(self) -> list[str]:
        return hosts_of(self.certificate)

    @property
    def expires(self) -> datetime:
        return self.certificate.not_valid_after_utc

    def describe(self) -> str:
        return f"covers {', '.join(self.hosts)} until {self.expires:%Y-%m-%d}"


def create_authority(federation: str, days: float = AUTHORITY_DAYS) -> Credentials:
    key = generate_key()
    name = _name(f"{_AUTHORITY} {federation}")
    certificate = (
        _draft(name, key, datetime.now(UTC) + timedelta(days=days))
        .issuer_name(name)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_key_usage(signs_certificates=True), critical=True)
        .sign(key, hashes.SHA384())
    )
    return Credentials(certificate, key)


def issue_certificate(
    authority: Credentials, hosts: Sequence[str], days: float = CERTIFICATE_DAYS
) -> Credentials:
    """A TLS server certificate for these names and addresses, with a key of its own."""
    now, last = datetime.now(UTC), authority.expires
    if last <= now:
        raise InputError(f"the federation's CA expired on {last:%Y-%m-%d}; provision again")
    if (asked := now + timedelta(days=days)) > last + timedelta(days=1):
        log.warning("the certificate ends with its CA, on %s; provision again by then", last.date())
    # gRPC's TLS library offers only P-256 in a handshake.
    key = ec.generate_private_key(ec.SECP256R1())
    names = [
        x509.IPAddress(ip) if (ip := as_ip(host)) else x509.DNSName(host)
        for host in dict.fromkeys(hosts)
    ]
    issuer_key = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.key.public_key())
    certificate = (
        _draft(_name("FedThorn server"), key, min(asked, last))
        .issuer_name(authority.certificate.subject)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(_key_usage(signs_certificates=False), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(issuer_key, critical=False)
        .sign(authority.key, hashes.SHA384())
    )
    return Credentials(certificate, key)


def hosts_of(certificate: x509.Certificate | None) -> list[str]:
    for names in (one.value for one in (certificate.extensions if certificate else ())):
        if isinstance(names, x509.SubjectAlternativeName):
            return [str(name.value) for name in names]
    return []


def is_of_a_federation(certificate: x509.Certificate) -> bool:
    """By its issuer's name alone, so this is fit only for choosing a message."""
    return _AUTHORITY in certificate.issuer.rfc4514_string()


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _draft(subject: x509.Name, key: PrivateKey, expires: datetime) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - _BACKDATING)
        .not_valid_after(expires)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _key_usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not signs_certificates,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
