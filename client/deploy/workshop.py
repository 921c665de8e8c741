"""A deployed assistant's models and data, from its kit and its operator's flags."""

from collections.abc import Callable
from dataclasses import replace

from flwr.serverapp import Grid

from fedthorn.client.app import make_assistant_app
from fedthorn.client.assistant import Assistant, Workshop
from fedthorn.client.deploy.join import Party, unless_silent
from fedthorn.client.own import own_conduct
from fedthorn.core import kit as files
from fedthorn.core.data.arrays import read_npz
from fedthorn.core.data.examples import ArraySource, Examples
from fedthorn.core.data.splits import load_site
from fedthorn.core.errors import InputError
from fedthorn.core.kit import Kit
from fedthorn.core.learner import Learner
from fedthorn.core.process import prepare_process
from fedthorn.core.scenario import Scenario


def load_assistant(
    kit: Kit, scenario: Scenario, *, data: str | None, drill: bool
) -> tuple[Learner, Callable[[Grid], Party]]:
    """Its student, and the assistant itself once there is a Grid for the devices."""
    prepare_process(scenario.train.threads)
    if not scenario.two_tiers or scenario.model.assistant is None:
        raise InputError(f"{kit.folder / files.SCENARIO} is damaged; copy the kit again")
    schema, number = kit.schema(), kit.uplink.id
    stored = read_npz(kit.folder / files.PUBLIC)
    if stored.keys() != {"inputs", "labels"}:
        raise InputError(f"{kit.folder / files.PUBLIC} is damaged; copy the kit again")
    public = Examples.of(ArraySource(stored["inputs"]), stored["labels"], schema)
    public = replace(public, augment=scenario.data.augment)
    workshop = Workshop(scenario, public, load_site(scenario, schema, 0, data) if data else None)
    for learner in (workshop.student, workshop.assistant):
        learner.check(public)
    conduct = own_conduct(scenario, scenario.attacking_assistants, number, drill)

    def with_devices(devices: Grid) -> Party:
        devices.get_node_ids()  # waits for them, so that the server's first round finds them there
        assistant = Assistant(number, workshop, devices, conduct)
        return Party(
            unless_silent(make_assistant_app(lambda _: assistant)),
            f"{workshop.student.signature} and {workshop.assistant.signature}",
            f"{len(public):,} public examples, models {scenario.model.name} and "
            f"{scenario.model.assistant}, rule {workshop.plan.assistant_rule.name}, "
            f"device {workshop.student.device}",
        )

    return workshop.student, with_devices
