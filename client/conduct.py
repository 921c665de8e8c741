"""Which attack a party carries out in each round, if any."""

from collections.abc import Callable

from fedthorn.client.attacks import Attack
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.data.examples import Examples

HONEST = Attack()

Conduct = Callable[[int, int], Attack]
"""Gives the attack of a party, by its id, in a round."""


def clients_conduct(scenario: Scenario, examples: Examples) -> Conduct:
    attacks: list[Attack] = [group.build() for group in scenario.attack.groups]
    attacks = [attack.prepared(scenario, examples) for attack in attacks]

    def conduct(client: int, server_round: int) -> Attack:
        groups = zip(attacks, scenario.attack_groups(server_round), strict=True)
        return next((attack for attack, members in groups if client in members), HONEST)

    return conduct


def assistants_conduct(scenario: Scenario, examples: Examples) -> Conduct:
    attack: Attack = scenario.attack.build().prepared(scenario, examples)
    return lambda number, at: attack if number in scenario.attacking_assistants(at) else HONEST


def drill_conduct(scenario: Scenario, examples: Examples) -> Conduct:
    """The attack that an operator named, in every round."""
    attack: Attack = scenario.attack.build().prepared(scenario, examples)
    return lambda party, server_round: attack
