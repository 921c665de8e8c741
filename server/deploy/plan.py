"""What the server will run and where, checked before any data is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from fedthorn.core.config.catalog import is_pretrained
from fedthorn.core.config.keys import flatten, holds_code
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.stored import read_stored
from fedthorn.core.errors import InputError
from fedthorn.core.kits import kit as files
from fedthorn.core.kits.address import Address, as_ip
from fedthorn.core.kits.certificates import Credentials
from fedthorn.core.kits.kit import Kit
from fedthorn.core.kits.roster import RosterFile
from fedthorn.core.log import Notify
from fedthorn.core.resolver import load_scenario
from fedthorn.core.transport.superlink import all_interfaces, require_free
from fedthorn.server.deploy.authority import read_credentials
from fedthorn.server.deploy.deployments import deployment_of

# Each party has its own value for these.
_LOCAL_KEYS = {
    "data.dir",
    "data.sheet",
    "data.day_first",
    "train.device",
    "train.threads",
    "train.mixed_precision",
    "train.deterministic",
    "server.memory_gb",
    "server.threads",
    "federation.join_timeout",
    "federation.join_grace",
    "federation.linger",
}
_EXPIRY_WARNING = timedelta(days=30)


@dataclass(frozen=True)
class ServerPlan:
    kit: Kit
    scenario: Scenario
    listen: Address
    credentials: Credentials
    roster: RosterFile

    @classmethod
    def read(
        cls, folder: Path, *, overrides: Sequence[str], listen: str | None, notify: Notify
    ) -> "ServerPlan":
        kit = Kit.open(folder, "server")
        scenario = _scenario(kit, overrides)
        address, credentials = listening(kit, listen, notify)
        return cls(kit, scenario, address, credentials, RosterFile(folder / files.ROSTER, notify))

    def client_names(self) -> dict[int, str]:
        return deployment_of(self.scenario).client_names(self.kit, self.roster)


def listening(kit: Kit, listen: str | None, notify: Notify) -> tuple[Address, Credentials]:
    """Where a server or an assistant will listen, and with what certificate."""
    credentials = read_credentials(kit)
    _check_expiry(credentials, notify)
    address = Address.parse(listen) if listen else _default_listen(kit, credentials)
    require_free(address)
    return address, credentials


def _scenario(kit: Kit, overrides: Sequence[str]) -> Scenario:
    path = kit.folder / files.SCENARIO
    scenario = load_scenario(path, overrides, simulated=False)
    if overrides:
        provisioned = read_stored(path)  # whose code may lie on another machine
        before, after = (_held_by_others(s) for s in (provisioned, scenario))
        changed = {key for key in before | after if before.get(key) != after.get(key)}
        kits, given = provisioned.model.weights, scenario.model.weights
        if (kits and (kit.folder / kits).resolve()) != (given and Path(given).resolve()):
            changed.add("model.weights")
        if fixed := sorted(changed - _LOCAL_KEYS):
            raise InputError(
                f"{fixed[0]} is in the other kits too, so --set cannot change it; provision again"
            )
    return scenario


def _held_by_others(scenario: Scenario) -> dict[str, object]:
    """Each party has its own copy of a user's code, so that counts by its last name alone."""
    held = flatten(deployment_of(scenario).members_view(attacks=True))
    own_code = [key for key in held if holds_code(key) and not is_pretrained(str(held[key]))]
    return held | {key: str(held[key]).rpartition(":")[2] for key in own_code}


def _check_expiry(credentials: Credentials, notify: Notify) -> None:
    left, cure = credentials.expires - datetime.now(UTC), "renew it with `fedthorn kits renew`"
    if left <= timedelta(0):
        raise InputError(f"the certificate expired on {credentials.expires:%Y-%m-%d}; {cure}")
    if left < _EXPIRY_WARNING:
        notify(f"the certificate expires on {credentials.expires:%Y-%m-%d}; {cure}")


def _default_listen(kit: Kit, credentials: Credentials) -> Address:
    """The kit's name may belong to a router, so listen everywhere, unless it is only loopback."""
    address = Address.parse(kit.listener.address)
    ips = [as_ip("127.0.0.1" if host == "localhost" else host) for host in credentials.hosts]
    if all(ip and ip.is_loopback for ip in ips):
        return Address(str(ips[0]), address.port)
    return all_interfaces(address.port)
