"""What a party does before it joins: it checks its credentials, its data and its way there."""

from pathlib import Path

from fedthorn.client.sealing import Keys
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.data import checks
from fedthorn.core.data.checks import Finding
from fedthorn.core.data.examples import Examples
from fedthorn.core.errors import InputError
from fedthorn.core.kits import kit as files
from fedthorn.core.kits.address import Address
from fedthorn.core.kits.keys import fingerprint, read_private_key, read_public_key
from fedthorn.core.kits.kit import Kit
from fedthorn.core.transport.connection import FleetConnection, LinkDownError
from fedthorn.core.transport.protocol import RefusedError
from fedthorn.core.transport.proxy import Proxy


def connect(
    kit: Kit, *, address: str | None = None, key: Path | None = None, proxy: str | None = None
) -> FleetConnection:
    """Checks the kit's credentials. Nothing is sent before the first call."""
    if key is None and not (kit.folder / files.NODE_KEY).exists():
        raise InputError(
            f"{kit.folder} has no {files.NODE_KEY}; name the key that this site made with --key"
        )
    return FleetConnection(
        Address.parse(address or kit.uplink.address),
        kit.ca_pem(),
        read_private_key(key or kit.folder / files.NODE_KEY),
        Proxy.parse(proxy) if proxy else None,
    )


def keys_for(
    kit: Kit, scenario: Scenario, connection: FleetConnection, pinned: Path | None
) -> Keys | None:
    """Those that this site seals its masks with, if its updates are hidden."""
    expected = read_public_key(pinned) if pinned else None
    if not scenario.secure.enabled:
        if expected:
            raise InputError(f"--helper-key is given, but {kit.folder} sends updates in the clear")
        return None
    if expected and expected != kit.helper_key():
        raise InputError(
            f"the kit's helper has the key {fingerprint(kit.helper_key())}, "
            f"but {pinned} is {fingerprint(expected)}; ask for a kit with that helper"
        )
    return Keys(connection.key, kit.helper_key())


def check_data(
    examples: Examples | None, origin: str | None, *, strict: bool, ignore_checks: bool
) -> list[Finding]:
    """Logs what it finds. A shard of a named data set has no origin, and needs no check."""
    if examples is None or origin is None:
        return []
    findings = checks.check_inputs(examples, origin) + checks.check_classes(examples, origin)
    checks.log_findings(findings)
    if strict:
        checks.refuse_serious(findings)
    if not ignore_checks:
        checks.refuse_other_units(findings)
    return findings


def check_connection(connection: FleetConnection, signature: str) -> Finding | None:
    """A server that is not up yet is no fault of the site's, so that finding is not serious."""
    address = connection.address
    try:
        connection.join(signature, dry_run=True)
    except RefusedError as error:
        return Finding(f"{address} would refuse this site: {error}", serious=True)
    except LinkDownError as error:
        diagnosis = connection.diagnose()
        cause = diagnosis.cause if diagnosis else str(error)
        return Finding(
            f"cannot reach {address}: {cause}", bool(diagnosis and diagnosis.needs_operator)
        )
    finally:
        connection.close()
    return None
