"""A deployed assistant's models and data, from its kit and its operator's flags."""

import io
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from flwr.serverapp import Grid

from fedthorn.client.app import make_assistant_app
from fedthorn.client.assistant import Assistant, Workshop
from fedthorn.client.deploy.join import unless_silent
from fedthorn.client.deploy.node import Handler
from fedthorn.client.own import own_conduct
from fedthorn.core import kit as files
from fedthorn.core.data.examples import ArraySource, Examples
from fedthorn.core.data.splits import load_site
from fedthorn.core.errors import InputError
from fedthorn.core.kit import Kit
from fedthorn.core.process import prepare_process
from fedthorn.core.scenario import Scenario


def load_assistant(
    kit: Kit,
    scenario: Scenario,
    *,
    data: str | None,
    model: str | None,
    assistant_model: str | None,
    rule: str | None,
    attack: str | None,
) -> tuple[int, Callable[[Grid], Handler]]:
    """Its student's size in bytes, and its app once there is a Grid for the devices."""
    prepare_process(scenario.train.threads)
    chosen = scenario.strategy.parameters["assistant_rule"]
    scenario = scenario.with_section(
        "model",
        name=_own_code("--model", model, scenario.model.name),
        assistant=_own_code("--assistant-model", assistant_model, str(scenario.model.assistant)),
    ).with_section(
        "strategy", assistant_rule=chosen | {"name": _own_code("--rule", rule, chosen["name"])}
    )
    schema, number = kit.schema(), kit.uplink.id
    with np.load(io.BytesIO(kit.read(files.PUBLIC)), allow_pickle=False) as stored:
        public = Examples.of(ArraySource(stored["inputs"]), stored["labels"], schema)
    public = replace(public, augment=scenario.data.augment)
    workshop = Workshop(scenario, public, load_site(scenario, schema, 0, data) if data else None)
    for learner in (workshop.student, workshop.assistant):
        learner.check(public)
    conduct = own_conduct(scenario, scenario.attacking_assistants, number, attack)

    def with_devices(devices: Grid) -> Handler:
        devices.get_node_ids()  # waits for them, so that the server's first round finds them there
        assistant = Assistant(number, workshop, devices, conduct)
        return unless_silent(make_assistant_app(lambda _: assistant))

    return workshop.student.layout.bytes, with_devices


def _own_code(flag: str, given: str | None, in_kit: str) -> str:
    if given is None and ":" in in_kit:
        raise InputError(f"the kit names {in_kit}, which is code: name your own copy with {flag}")
    return given or in_kit
