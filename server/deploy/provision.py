"""From a scenario to a folder of kits, each with only what its party may have."""

import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import tomli_w

from fedthorn.core import kit as files
from fedthorn.core.address import Address
from fedthorn.core.data.splits import load_splits
from fedthorn.core.errors import InputError, suggest
from fedthorn.core.keys import PublicKey, read_file
from fedthorn.core.models import build_model
from fedthorn.core.scenario import Scenario
from fedthorn.core.scenario_file import dump_scenario
from fedthorn.server.deploy.authority import Authority
from fedthorn.server.deploy.certificates import CERTIFICATE_DAYS
from fedthorn.server.deploy.client_view import client_view


def provision(
    scenario: Scenario,
    address: Address,
    out: Path,
    *,
    names: Sequence[str] = (),
    site_keys: Mapping[str, PublicKey] | None = None,
    other_hosts: Sequence[str] = (),
    days: int = CERTIFICATE_DAYS,
) -> Authority:
    """Writes all kits or none. `site_keys` are by client name or id."""
    applicants = _applicants(scenario.federation.clients, names, site_keys or {})
    with _all_or_nothing(out) as draft:
        # Before the data is loaded: this seed picks the reference set, and so shapes the schema.
        if scenario.server_seed is None and "seed" not in scenario.model_fields_set:
            scenario = scenario.model_copy(update={"server_seed": secrets.randbits(63)})
        splits = load_splits(scenario)
        scenario = splits.sized(scenario)
        # A model that cannot be built should fail here, and not on every machine.
        build_model(scenario.model.name, splits.schema, scenario.seed, scenario.model.weights)
        shared = {files.SCHEMA: splits.schema.model_dump_json(indent=2).encode()}
        if scenario.model.weights is not None:
            shared[files.WEIGHTS] = read_file(Path(scenario.model.weights))
            scenario = scenario.with_section("model", weights=files.WEIGHTS)
        authority = Authority.create(
            draft,
            address,
            other_hosts=other_hosts,
            days=days,
            client_files=shared | {files.SCENARIO: _client_scenario(scenario, attacks=False)},
            server_files=shared | {files.SCENARIO: dump_scenario(scenario).encode()},
        )
        attackers = _ever_attack(scenario)
        for member in authority.add(applicants):
            if member.id in attackers:
                drill = _client_scenario(scenario, attacks=True)
                (authority.kit_folder(member) / files.SCENARIO).write_bytes(drill)
    return Authority.open(out)


def _client_scenario(scenario: Scenario, *, attacks: bool) -> bytes:
    return tomli_w.dumps(client_view(scenario, attacks=attacks)).encode()


def _ever_attack(scenario: Scenario) -> frozenset[int]:
    if scenario.attack.name != "none" and scenario.attack.schedule == "per-round":
        return frozenset(range(scenario.federation.clients))
    return scenario.attackers(scenario.attack.start_round)


def _applicants(
    clients: int, names: Sequence[str], site_keys: Mapping[str, PublicKey]
) -> list[tuple[str, PublicKey | None]]:
    if names and len(names) != clients:
        raise InputError(f"{len(names)} names are given, but federation.clients is {clients}")
    names = names or [f"client-{number}" for number in range(clients)]
    ids = {label: number for number, name in enumerate(names) for label in (name, str(number))}
    for label in site_keys:
        if label not in ids:
            raise InputError(f"'{label}' has a key but is no client; {suggest(label, names)}")
    keys = {ids[label]: key for label, key in site_keys.items()}
    if len(keys) < len(site_keys):
        raise InputError("one client is given two keys, by its name and by its id")
    return [(name, keys.get(number)) for number, name in enumerate(names)]


@contextmanager
def _all_or_nothing(out: Path) -> Iterator[Path]:
    """The draft lies inside `out`, which may be a mount point and so cannot be replaced."""
    try:
        existed = out.exists()
        if existed and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"{out} is not an empty folder; kits are never overwritten")
        out.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=out))
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}") from None
    try:
        yield draft
        for kit in draft.iterdir():
            kit.rename(out / kit.name)
    finally:
        shutil.rmtree(draft)
        if not existed and not any(out.iterdir()):
            out.rmdir()
