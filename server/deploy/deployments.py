"""What each topology makes of a deployment: who gets which kit, and what the server expects."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import tomli_w
from torch import Tensor

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.topology import Flat, TwoTiers, topology_of
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.public import packed
from fedthorn.core.errors import InputError
from fedthorn.core.files import read_json
from fedthorn.core.kits import kit as files
from fedthorn.core.kits.address import Address
from fedthorn.core.kits.keys import PublicKey
from fedthorn.core.kits.kit import Kit
from fedthorn.core.kits.roster import RosterFile
from fedthorn.core.secure.limits import Limits
from fedthorn.core.status.snapshot import Role
from fedthorn.core.wire.messages import wire_bytes
from fedthorn.server.deploy.authority import Authority
from fedthorn.server.deploy.client_view import assistant_view, client_view

MEMORY_PER_DEVICE, MOST_NUMBERS = 2048, 512

Applicant = tuple[str, PublicKey | None]
Files = dict[str, bytes]


@dataclass(frozen=True)
class FlatDeployment:
    members_role: ClassVar[Role] = "site"

    scenario: Scenario

    def members_view(self, *, attacks: bool) -> dict[str, Any]:
        """What those who talk to the server know of the scenario."""
        return client_view(self.scenario, attacks=attacks)

    def members_files(self, public: Examples) -> Files:
        return {files.SCENARIO: _toml(self.members_view(attacks=False))}

    def addresses(self, server: Address, given: Sequence[Address]) -> list[Address]:
        """Where the parties other than the server listen."""
        return _addresses(server, given, 0)

    def issue_kits(
        self,
        authority: Authority,
        applicants: Mapping[int, Applicant],
        addresses: Sequence[Address],
        shared: Files,
        days: int,
    ) -> None:
        self._enrol(authority, applicants)

    def client_names(self, kit: Kit, roster: RosterFile) -> dict[int, str]:
        return roster().names

    def clients_among(self, members: Collection[int]) -> Collection[int]:
        """The clients that a run has while the server has these members."""
        return members

    def reply_bytes(self, tensors: Mapping[str, Tensor]) -> int:
        return wire_bytes(tensors)

    def quorum(self) -> int:
        """Of the server's own members. With two tiers, the same share of the round's assistants."""
        federation, members = self.scenario.federation, topology_of(self.scenario).members_per_round
        return math.ceil(federation.quorum * members / federation.per_round)

    def _enrol(self, host: Authority, applicants: Mapping[int, Applicant]) -> None:
        attackers = self._ever_attack(self.scenario.attackers, self.scenario.federation.clients)
        for member in host.add(list(applicants.values()), list(applicants)):
            if member.id in attackers:
                drill = _toml(client_view(self.scenario, attacks=True))
                (host.kit_folder(member) / files.SCENARIO).write_bytes(drill)

    def _ever_attack(self, in_round: Callable[[int], frozenset[int]], among: int) -> frozenset[int]:
        attack = self.scenario.attack
        first = in_round(max((group.start_round for group in attack.groups), default=1))
        return frozenset(range(among)) if first and attack.schedule == "per-round" else first


class SecureDeployment(FlatDeployment):
    def reply_bytes(self, tensors: Mapping[str, Tensor]) -> int:
        """A share, whose values take 8 bytes each, or the helper's measurements of all."""
        values = sum(tensor.numel() for tensor in tensors.values())
        return 8 * max(values, MOST_NUMBERS * self.scenario.federation.per_round)

    def quorum(self) -> int:
        return max(super().quorum(), Limits.of(self.scenario, 0).fewest_clients)


class TieredDeployment(FlatDeployment):
    members_role = "assistant"

    def members_view(self, *, attacks: bool) -> dict[str, Any]:
        return assistant_view(self.scenario, attacks=attacks)

    def members_files(self, public: Examples) -> Files:
        return super().members_files(public) | {files.PUBLIC: _npz(public)}

    def addresses(self, server: Address, given: Sequence[Address]) -> list[Address]:
        return _addresses(server, given, self.scenario.federation.assistants)

    def issue_kits(
        self,
        authority: Authority,
        applicants: Mapping[int, Applicant],
        addresses: Sequence[Address],
        shared: Files,
        days: int,
    ) -> None:
        scenario = self.scenario
        for_devices = shared | {files.SCENARIO: _toml(client_view(scenario, attacks=False))}
        for number, address in enumerate(addresses):
            (assistant,) = authority.add([(f"assistant-{number}", None)])
            host = authority.delegate(assistant, address, for_devices, days)
            if number in self._ever_attack(scenario.attacking_assistants, len(addresses)):
                host.server.write(files.SCENARIO, _toml(self.members_view(attacks=True)))
            own = {n: one for n, one in applicants.items() if scenario.assistant_of(n) == number}
            self._enrol(host, own)
        authority.list_devices()

    def client_names(self, kit: Kit, roster: RosterFile) -> dict[int, str]:
        return read_json(kit.folder / files.DEVICE_NAMES, dict[int, str])

    def clients_among(self, members: Collection[int]) -> Collection[int]:
        return range(self.scenario.federation.clients)

    def reply_bytes(self, tensors: Mapping[str, Tensor]) -> int:
        """An assistant also sends its rule's memory, which can hold three students."""
        return 3 * wire_bytes(tensors) + MEMORY_PER_DEVICE * self.scenario.federation.clients


def deployment_of(scenario: Scenario) -> FlatDeployment:
    if scenario.hides_updates:
        return SecureDeployment(scenario)
    return {Flat: FlatDeployment, TwoTiers: TieredDeployment}[type(topology_of(scenario))](scenario)


def _addresses(server: Address, given: Sequence[Address], count: int) -> list[Address]:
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
    return packed(examples)
