"""From a scenario to a folder of kits, each with only what its party may have."""

import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
from torch import nn

from fedthorn.core.config.from_run import start_file
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.sites import find_sites
from fedthorn.core.config.stored import dump_scenario
from fedthorn.core.config.topology import topology_of
from fedthorn.core.data.splits import Splits, load_splits
from fedthorn.core.defaults import sized
from fedthorn.core.errors import InputError, suggest
from fedthorn.core.kits import kit as files
from fedthorn.core.kits.address import Address
from fedthorn.core.kits.certificates import CERTIFICATE_DAYS
from fedthorn.core.kits.keys import PublicKey
from fedthorn.core.kits.roster import usable_name
from fedthorn.core.privacy.check import check_privacy
from fedthorn.core.secure.limits import HelperTerms, Limits
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.models import build_model
from fedthorn.core.training.weight_files import read_weights_file, tensors_in
from fedthorn.server.deploy.authority import Authority
from fedthorn.server.deploy.deployments import Applicant, Files, deployment_of
from fedthorn.server.deploy.servers_data import with_servers_data
from fedthorn.server.predecessor import checked_sha256
from fedthorn.strategies.methods.stack import Stack, own_methods
from fedthorn.strategies.secure.setup import rule_and_intake


def provision(
    scenario: Scenario,
    address: Address,
    out: Path,
    *,
    names: Sequence[str] = (),
    site_keys: Mapping[str, PublicKey] | None = None,
    helper_key: PublicKey | None = None,
    other_hosts: Sequence[str] = (),
    assistant_addresses: Sequence[Address] = (),
    days: int = CERTIFICATE_DAYS,
    repeatable: bool = False,
) -> Authority:
    """Writes all kits or none. `site_keys` are by client name or id."""
    if scenario.secure.enabled and helper_key is None:
        raise InputError(
            "[secure] needs a helper: have its operator run `fedthorn keygen`, "
            "and give the .pub file with --helper-key"
        )
    if helper_key is not None and not scenario.secure.enabled:
        raise InputError("--helper-key would hide nothing without --set secure.enabled=true")
    if scenario.data.sites and not names:
        names = [usable_name(name) for name in find_sites(scenario.data.sites)]
    applicants = _applicants(scenario.federation.clients, names, site_keys or {})
    addresses = deployment_of(scenario).addresses(address, assistant_addresses)
    scenario = with_servers_data(scenario)
    with _all_or_nothing(out) as draft:
        # Before the data is loaded: this seed picks the reference set, and so shapes the schema.
        if scenario.server_seed is None and not repeatable:
            scenario = scenario.model_copy(update={"server_seed": secrets.randbits(63)})
        splits = load_splits(scenario)
        scenario = sized(scenario, splits)
        # A model that cannot be built should fail here, and not on every machine.
        model = build_model(scenario.model, splits.schema, scenario.seed)
        of_sites, of_server = _starting_weights(scenario, splits, model)
        on_cpu = scenario.train.model_copy(update={"device": "cpu"})
        learner = Learner.of(model, splits.schema, on_cpu)
        check_privacy(scenario, learner, splits.test)
        methods = Stack(learner.layout, own_methods(scenario, learner))
        if helper_key:
            rule_and_intake(scenario, methods)
        for group in scenario.attack.groups:
            group.build().check(splits.schema)
        shared = {files.SCHEMA: splits.schema.model_dump_json(indent=2).encode()}
        if of_sites:
            scenario = scenario.with_section("model", weights=files.WEIGHTS, from_run=None)
            shared |= of_sites
        own_scenario = dump_scenario(scenario).encode()
        scenario = scenario.with_section("data", group=splits.group)  # if it was only found
        deployment = deployment_of(scenario)
        authority = Authority.create(
            draft,
            address,
            other_hosts=other_hosts,
            days=days,
            client_files=shared | deployment.members_files(splits.public),
            server_files=shared | of_server | {files.SCENARIO: own_scenario},
            serves=topology_of(scenario).member,
        )
        deployment.issue_kits(authority, dict(enumerate(applicants)), addresses, shared, days)
        if helper_key:
            size = learner.layout.size
            terms = HelperTerms(limits=Limits.of(scenario, size), parameters=size)
            authority.add_helper(helper_key, terms.model_dump_json(indent=2).encode())
    return Authority.open(out)


def _starting_weights(scenario: Scenario, splits: Splits, model: nn.Module) -> tuple[Files, Files]:
    """For the sites, and for the server if it needs the earlier run's model as that was."""
    if (file := start_file(scenario.model)) is None:
        return {}, {}
    save, state = safetensors.torch.save, read_weights_file(file)
    if (earlier := splits.earlier) is None:
        return {files.WEIGHTS: save(state)}, {}
    checked_sha256(earlier)
    grown = tensors_in(model.state_dict())
    return {files.WEIGHTS: save(grown)}, {files.WEIGHTS: save(state, earlier.metadata)}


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
