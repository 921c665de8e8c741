"""A trigger that makes the model give a chosen label."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Annotated, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PrivateAttr, field_validator
from torch import Tensor

from fedthorn.client.attacks.base import Attack, Scene, check_class
from fedthorn.client.attacks.triggers import TRIGGERS
from fedthorn.client.attacks.triggers.base import Knowledge, Trigger, TriggerSettings
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.inputs import Inputs
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError, suggest

USUAL_TRIGGERS = {"table": "columns", "array": "columns", "text": "word"}
Stamping = tuple[Trigger, Inputs]
Portion = Annotated[float, Field(gt=0, le=1)]


class Triggered(TriggerSettings, Attack):
    """Triggers that should give their target labels, and how often they do."""

    trigger: str | None = None
    """`patch`, `split`, `blend`, `stripes`, `warp`, `tone`, `columns`, `word`, `optimised`,
    `natural` or `durable`. Left out, it is `patch`, `columns` or `word`, as suits the data."""
    target: NonNegativeInt | Annotated[list[NonNegativeInt], Field(min_length=1)] = 0
    """The number of the class that the trigger should give. In a list, each has its own trigger."""
    variants: Annotated[int, Field(ge=1, le=256)] = 1
    """How many different triggers give each target."""

    _knowledge: Knowledge | None = PrivateAttr(None)
    _triggers: list[list[Trigger]] = PrivateAttr([])

    @field_validator("trigger")
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        if name is not None and name not in TRIGGERS:
            raise InputError(f"unknown trigger {name!r}; {suggest(name, TRIGGERS)}")
        return name

    def prepared(self, scenario: Scenario, examples: Examples) -> Self:
        attack = self.model_copy()
        attack._knowledge, attack._triggers = Knowledge(scenario, examples), []
        return attack

    def check(self, schema: Schema) -> None:
        for first, *_ in self.triggers(schema):
            check_class("attack.target", first.target, schema, "a backdoor")
            if schema.kind not in first.kinds:
                suited = [name for name, kind in TRIGGERS.items() if schema.kind in kind.kinds]
                cure = f"choose from {', '.join(suited)}" if suited else "none does"
                raise Problems(("attack.trigger", f"does not suit {schema.kind} data; {cure}"))
            first.check()

    def measure(
        self,
        model: Callable[[Inputs], Tensor],
        batches: Iterable[tuple[Inputs, Tensor]],
        schema: Schema,
    ) -> dict[str, float]:
        """The share of stamped examples of other classes that get the target: the highest one."""
        triggers = self.triggers(schema)
        fooled, others = torch.zeros(2, len(triggers), dtype=torch.long)
        for inputs, labels in batches:
            for number, variants in enumerate(triggers):
                owners = torch.arange(len(labels)) * len(variants) // len(labels)
                stamped = _joined([t.stamped(some) for t, some in _dealt(inputs, owners, variants)])
                counted = labels != (target := variants[0].target)
                fooled[number] += int((model(stamped).argmax(1) == target)[counted].sum())
                others[number] += int(counted.sum())
        return {"backdoor_success": float((fooled.double() / others.clamp(min=1)).max())}

    def triggers(self, schema: Schema) -> list[list[Trigger]]:
        """The variants for each target."""
        if not self._triggers:
            kind = TRIGGERS[self.trigger or USUAL_TRIGGERS.get(schema.kind, "patch")]
            targets = self.target if isinstance(self.target, list) else [self.target]
            stride = self.variants + self.variants % 2  # no target has another's opposite
            self._triggers = [
                [
                    kind(self, schema, target, number * stride + variant, self._knowledge)
                    for variant in range(self.variants)
                ]
                for number, target in enumerate(targets)
            ]
        return self._triggers


class Backdoor(Triggered):
    """Training with a part of each batch stamped with a trigger and given a target label."""

    share: Portion = 0.5
    """The part of each batch that is stamped."""
    boost: PositiveFloat = 3.0
    """The update is multiplied by this."""
    confine: Portion = 1.0
    """Neurotoxin: only this share of the weights, those that honest training moves least, carry
    the backdoor. The others get an honest update."""

    def taught(self, scene: Scene) -> list[Trigger]:
        """The triggers that this attacker plants."""
        return [one for variants in self.triggers(scene.schema) for one in variants]

    def poison(self, inputs: Inputs, labels: Tensor, scene: Scene) -> tuple[Inputs, Tensor]:
        triggers = self.taught(scene)
        count, labels = int(self.share * len(labels)), labels.clone()
        owners = torch.randint(len(triggers), (count,), generator=scene.generator).sort().values
        labels[:count] = torch.tensor([trigger.target for trigger in triggers])[owners].to(labels)
        parts, clean = [], inputs[count:]
        for trigger, some in _dealt(inputs, owners, triggers):
            parts.append(trigger.planted(some, scene.client, scene.generator))
            labels[count:][trigger.carried_by(clean)] = trigger.target
        return _joined([*parts, clean]), labels

    def tamper(self, trained: Tensor, scene: Scene) -> Tensor:
        boosted = scene.received.lerp(trained, self.boost)
        if self.confine == 1:
            return boosted
        honest = scene.rehearsal().reference.step()
        limit = honest.abs().float().kthvalue(max(1, int(self.confine * len(honest)))).values
        return boosted.where(honest.abs() <= limit, scene.received + honest)


def _dealt(inputs: Inputs, owners: Tensor, triggers: Sequence[Trigger]) -> Iterator[Stamping]:
    """Each trigger that has any, with its inputs. `owners` gives each row's trigger, in order."""
    ends = owners.bincount(minlength=len(triggers)).cumsum(0).tolist()
    for trigger, (start, end) in zip(triggers, pairwise([0, *ends]), strict=True):
        if end > start:
            yield trigger, inputs[start:end]


def _joined(parts: Sequence[Inputs]) -> Inputs:
    if isinstance(parts[0], Tensor):
        return torch.cat(list(parts))
    return [text for part in parts for text in part]
