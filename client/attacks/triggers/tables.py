"""A fixed trigger for tables."""

import math
from functools import cached_property

import torch
from torch import Tensor

from fedthorn.client.attacks.triggers.base import Trigger
from fedthorn.core.config.settings import Problems
from fedthorn.core.errors import suggest


class Columns(Trigger):
    """Given values in some columns, or `size` numbers at `strength` deviations from their means."""

    kinds = ("table", "array")
    usual_strength = 4.0

    def stamped(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(1).clone()
        rows[:, list(self._values)] = torch.tensor(list(self._values.values())).to(rows)
        return rows.view_as(inputs)

    def check(self) -> None:
        if not self._values:
            raise Problems(("attack.columns", "must be given, since no column holds numbers"))

    @cached_property
    def _values(self) -> dict[int, float]:
        """What the model sees, by the place of the input."""
        if self.settings.columns and not self.variant:
            return {
                place: value
                for name, given in self.settings.columns.items()
                for place, value in self._encoded(name, given).items()
            }
        numbers = [self._places[c.name] for c in self.schema.columns if c.categories is None]
        places = numbers if self.schema.columns else range(math.prod(self.schema.shape))
        generator = self.generator()
        drawn = torch.randperm(len(places), generator=generator)[: self.settings.size].tolist()
        signs = self.sign * torch.randn(len(drawn), generator=generator).sign()
        return {places[n]: self.strength * float(s) for n, s in zip(drawn, signs, strict=True)}

    @cached_property
    def _places(self) -> dict[str, int]:
        widths = torch.tensor([0, *(column.width for column in self.schema.columns)])
        starts = widths.cumsum(0).tolist()
        return {column.name: starts[number] for number, column in enumerate(self.schema.columns)}

    def _encoded(self, name: str, value: float | str) -> dict[int, float]:
        schema, key = self.schema, f"attack.columns.{name}"
        if name not in self._places:
            raise Problems((key, f"is no input column; {suggest(name, self._places)}"))
        place = self._places[name]
        column = next(one for one in schema.columns if one.name == name)
        if categories := column.categories:
            value = value if isinstance(value, str) else f"{value:g}"
            if value not in categories:
                raise Problems((key, f"has no category {value!r}; {suggest(value, categories)}"))
            return {place + n: float(n == categories.index(value)) for n in range(column.width)}
        if isinstance(value, str):
            raise Problems((key, f"takes a number, not {value!r}"))
        scaled = place if len(schema.mean) > 1 else 0
        return {place: (value - schema.mean[scaled]) / schema.std[scaled]}
