"""From a scenario to a folder of kits, each with only what its party may have."""

import io
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import tomli_w

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.sites import find_sites
from fedthorn.core.config.stored import dump_scenario
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.sources import CPU
from fedthorn.core.data.splits import load_splits
from fedthorn.core.defaults import sized
from fedthorn.core.errors import InputError, suggest
from fedthorn.core.kits import kit as files
from fedthorn.core.kits.address import Address
from fedthorn.core.kits.certificates import CERTIFICATE_DAYS
from fedthorn.core.kits.keys import PublicKey
from fedthorn.core.kits.roster import usable_name
from fedthorn.core.privacy.check import check_privacy
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.models import build_model
from fedthorn.core.training.weight_files import read_weights_file
from fedthorn.server.deploy.authority import Authority
from fedthorn.server.deploy.client_view import assistant_view, client_view
from fedthorn.server.deploy.servers_data import with_servers_data

Applicant = tuple[str, PublicKey | None]


def provision(
    scenario: Scenario,
    address: Address,
    out: Path,
    *,
    names: Sequence[str] = (),
    site_keys: Mapping[str, PublicKey] | None = None,
    other_hosts: Sequence[str] = (),
    assistant_addresses: Sequence[Address] = (),
    days: int = CERTIFICATE_DAYS,
    repeatable: bool = False,
) -> Authority:
    """Writes all kits or none. `site_keys` are by client name or id."""
    if scenario.data.sites and not names:
        names = [usable_name(name) for name in find_sites(scenario.data.sites)]
    applicants = _applicants(scenario.federation.clients, names, site_keys or {})
    addresses = _assistant_addresses(scenario, address, assistant_addresses)
    scenario = with_servers_data(scenario)
    with _all_or_nothing(out) as draft:
        # Before the data is loaded: this seed picks the reference set, and so shapes the schema.
        if scenario.server_seed is None and not repeatable:
            scenario = scenario.model_copy(update={"server_seed": secrets.randbits(63)})
        splits = load_splits(scenario)
        scenario = sized(scenario, splits)
        # A model that cannot be built should fail here, and not on every machine.
        model = build_model(scenario.model, splits.schema, scenario.seed)
        on_cpu = scenario.train.model_copy(update={"device": "cpu"})
        check_privacy(scenario, Learner.of(model, splits.schema, on_cpu), splits.test)
        for group in scenario.attack.groups:
            group.build().check(splits.schema)
        shared = {files.SCHEMA: splits.schema.model_dump_json(indent=2).encode()}
        if scenario.model.weights is not None:
            shared[files.WEIGHTS] = safetensors.torch.save(
                read_weights_file(Path(scenario.model.weights))
            )
            scenario = scenario.with_section("model", weights=files.WEIGHTS)
        own_scenario = dump_scenario(scenario).encode()
        scenario = scenario.with_section("data", group=splits.group)  # if it was only found
        for_clients = shared | {files.SCENARIO: _toml(client_view(scenario, attacks=False))}
        for_members = for_clients
        if scenario.two_tiers:
            view = _toml(assistant_view(scenario, attacks=False))
            for_members = shared | {files.SCENARIO: view, files.PUBLIC: _npz(splits.public)}
        authority = Authority.create(
            draft,
            address,
            other_hosts=other_hosts,
            days=days,
            client_files=for_members,
            server_files=shared | {files.SCENARIO: own_scenario},
            serves="assistant" if scenario.two_tiers else "client",
        )
        if not scenario.two_tiers:
            _enrol(authority, scenario, dict(enumerate(applicants)))
        for number, own_address in enumerate(addresses):
            (assistant,) = authority.add([(f"assistant-{number}", None)])
            host = authority.delegate(assistant, own_address, for_clients, days)
            if number in _ever_attack(scenario, scenario.attacking_assistants, len(addresses)):
                host.server.write(files.SCENARIO, _toml(assistant_view(scenario, attacks=True)))
            own = {n: one for n, one in enumerate(applicants) if scenario.assistant_of(n) == number}
            _enrol(host, scenario, own)
        if scenario.two_tiers:
            authority.list_devices()
    return Authority.open(out)


def _enrol(host: Authority, scenario: Scenario, applicants: Mapping[int, Applicant]) -> None:
    attackers = _ever_attack(scenario, scenario.attackers, scenario.federation.clients)
    for member in host.add(list(applicants.values()), list(applicants)):
        if member.id in attackers:
            drill = _toml(client_view(scenario, attacks=True))
            (host.kit_folder(member) / files.SCENARIO).write_bytes(drill)


def _assistant_addresses(
    scenario: Scenario, server: Address, given: Sequence[Address]
) -> list[Address]:
    count = scenario.federation.assistants if scenario.two_tiers else 0
    if given and len(given) != count:
        raise InputError(f"{len(given)} assistant addresses are given, for {count} assistants")
    following = [f"{str(server).rpartition(':')[0]}:{server.port + 1 + n}" for n in range(count)]
    addresses = list(given or map(Address.parse, following))
    if len({server, *addresses}) <= count:
        raise InputError("the server and each assistant need an address of their own")
    return addresses


def _toml(view: Mapping[str, Any]) -> bytes:
    return tomli_w.dumps(view).encode()


def _npz(examples: Examples) -> bytes:
    if not len(examples):
        raise InputError("fedta needs a public set: give data.public, or data.public_size")
    if not examples.schema.shape:
        raise InputError(
            f"an assistant's kit cannot hold a public set of {examples.schema.kind} data"
        )
    stream = io.BytesIO()
    inputs = examples.source.take(examples.rows, CPU).numpy()
    np.savez_compressed(stream, inputs=inputs, labels=examples.labels)
    return stream.getvalue()


def _ever_attack(
    scenario: Scenario, attackers: Callable[[int], frozenset[int]], parties: int
) -> frozenset[int]:
    first = attackers(max((group.start_round for group in scenario.attack.groups), default=1))
    return frozenset(range(parties)) if first and scenario.attack.schedule == "per-round" else first


def _applicants(
    clients: int, names: Sequence[str], site_keys: Mapping[str, PublicKey]
) -> list[Applicant]:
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
