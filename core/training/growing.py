"""Fitting an earlier model's weights to a schema with new classes or categories.

Nothing is assumed of a model's layers. An axis of a tensor belongs to the inputs or the outputs if
its size follows theirs, and the grown model is then tried against the earlier one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from fedthorn.core.data.earlier import Earlier
from fedthorn.core.data.matching import Match, Places
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.text import list_names
from fedthorn.core.training.chances import reader_of
from fedthorn.core.training.outputs import run_model
from fedthorn.core.training.randomness import torch_generator
from fedthorn.core.training.weight_files import tensors_in

State = Mapping[str, Tensor]
TRIED = 8
CURE = (
    "let the model's function take input_shape and outputs, and use them only for its first and "
    'last layers. For new values to count as "other", list the old ones in data.categories'
)


@dataclass
class Growth:
    earlier: Earlier
    match: Match
    build: Callable[[Schema, State | None], nn.Module]
    """The model for a schema, with these weights or with new ones."""

    def weights(self, state: State) -> State:
        blank = self._blank(self.match.new)
        grown = {name: self._tensor(name, one, blank.get(name, one)) for name, one in state.items()}
        try:
            model = self.build(self.match.new, grown)
        except InputError as error:
            raise self._refusal(str(error)) from None
        self._check(model, state)
        return grown

    def _tensor(self, name: str, tensor: Tensor, blank: Tensor) -> Tensor:
        for axis, sizes in enumerate(zip(tensor.shape, blank.shape, strict=False)):
            if (places := self._places_along(name, axis, sizes)) is None:
                continue
            rows, (old, new) = tensor.movedim(axis, 0), places.kept
            if places is self.match.outputs:  # a mean of the logits is never the highest
                filler = rows.double().mean(0)
            else:  # a new input has no effect, whatever a norm before that layer makes of it
                filler = blank if blank.ndim == 1 else torch.zeros(())
            grown = rows.new_empty(sizes[1], *rows.shape[1:]).copy_(filler)
            grown[new] = rows[old]
            tensor = grown.movedim(0, axis)
        return tensor

    def _places_along(self, name: str, axis: int, sizes: tuple[int, int]) -> Places | None:
        inputs, outputs = self.match.inputs, self.match.outputs
        fitting = [one for one in (inputs, outputs) if one and sizes == _sizes_of(one)]
        if len(fitting) == 1 and sizes[0] != sizes[1]:
            return fitting[0]
        added = self._probe[name].shape[axis] - sizes[1] if fitting and name in self._probe else 0
        places = {1: inputs, 2: outputs}.get(added)
        return places if places in fitting else None

    @cached_property
    def _probe(self) -> State:
        """With one more input and two more outputs, for sizes that are alike by chance."""
        new = self.match.new
        more = {"shape": [new.shape[0] + 1]} if new.columns else {}
        classes = {"classes": [*new.classes, "", " "]} if new.classes else {}
        return self._blank(new.model_copy(update=more | classes))

    def _blank(self, schema: Schema) -> State:
        return tensors_in(self.build(schema, None).state_dict())

    @torch.no_grad()
    def _check(self, model: nn.Module, state: State) -> None:
        match = self.match
        new = old = torch.randn(TRIED, *match.old.shape, generator=torch_generator(0, "growth"))
        if match.inputs:
            (source, target), values = match.inputs.kept, old
            old, new = (torch.zeros(TRIED, *one.shape) for one in (match.old, match.new))
            old[:, source] = new[:, target] = values[:, source]
        try:
            before = _logits(self.build(match.old, state), old, match.old)
        except Exception as error:  # as for text, or if its code now states the number of classes
            if not match.inputs:
                return
            raise self._refusal(f"it cannot be run with the earlier inputs ({error})") from None
        try:
            after = _logits(model, new, match.new)
        except Exception as error:
            raise self._refusal(f"it fails on the new inputs ({error})") from None
        if match.outputs:
            if after.shape[1:2] != (match.new.outputs,):
                raise self._refusal(f"it does not give {match.new.outputs} outputs")
            kept = zip((before, after), match.outputs.kept, strict=True)
            before, after = (one[:, at] - one[:, at].mean(1, keepdim=True) for one, at in kept)
        if not torch.allclose(before, after, rtol=1e-3, atol=1e-3):
            raise self._refusal("it would not give the earlier model's outputs")

    def _refusal(self, cause: str) -> InputError:
        news = list_names(self.match.news() or ['an input for "other" values'])
        return self.earlier.refusal(f"lacked {news}, and its model cannot grow: {cause}; {CURE}")


def _sizes_of(places: Places) -> tuple[int, int]:
    return len(places.before), len(places.after)


def _logits(model: nn.Module, inputs: Tensor, schema: Schema) -> Tensor:
    outputs = reader_of(model).logits(model.eval(), inputs, partial(run_model, model))
    return schema.task.logits(outputs)
