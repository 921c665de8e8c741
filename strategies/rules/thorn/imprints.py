"""What an update shows of the inputs that made it.

A linear layer's update is a weighted sum of its inputs. So where such a layer reads the model's
inputs, a trigger of any shape leaves its imprint there.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedthorn.core.tasks.classification import Classification
from fedthorn.core.training.randomness import torch_generator
from fedthorn.strategies.reference import SMALL, Reference
from fedthorn.strategies.rules.thorn.whitening import Whitening

MOST_EXAMPLES, MOST_INPUTS, FEWEST_DIRECTIONS = 500, 4096, 4
ITERATIONS = 6


@dataclass(frozen=True)
class InputLayer:
    """A classifier's linear layer that reads its inputs, before any other that trains."""

    weights: slice
    biases: slice
    """Where they lie in an update."""
    whitening: Whitening
    of_second_half: Whitening
    """To it, the reference set's first half is as new as a client's examples are."""

    def imprints(self, updates: Tensor, seed: int) -> Tensor:
        """For each update, the whitened input that it holds most of, as long as that amount."""
        return self._strongest(updates, self.whitening.matrix, seed)

    def sampling_error(self, reference: Reference) -> float:
        """The length of the imprint that clean examples leave by chance."""
        update = reference.part(slice(min(MOST_EXAMPLES, len(reference.examples)) // 2)).step()
        (imprint,) = self._strongest(update[None], self.of_second_half.matrix, reference.seed)
        # With epochs, half of the examples take half of the steps.
        return float(imprint.norm()) * math.sqrt(2 if reference.settings.epochs else 1)

    def without(self, update: Tensor, direction: Tensor) -> Tensor:
        """The update that the client's inputs would have made if they had lacked that imprint."""
        return update - self._part(update, *self._gauge_and_input(direction))

    def erasure(self, model: Tensor, direction: Tensor) -> Tensor:
        """The update after which the layer ignores how much of that imprint an input holds."""
        gauge, imprinted = self._gauge_and_input(direction)
        return -self._part(model, imprinted, gauge)

    def in_one_input(self, directions: Tensor) -> Tensor:
        """For each unit direction, its highest cosine with the imprint of a single input."""
        return (directions @ self._single_inputs.T).abs().amax(1)

    @cached_property
    def _single_inputs(self) -> Tensor:
        return normalize(self.whitening.matrix)

    def _gauge_and_input(self, direction: Tensor) -> tuple[Tensor, Tensor]:
        """What measures an imprint in an input, and the input that holds one unit of it."""
        return self.whitening.matrix @ direction, direction @ self.whitening.back

    def _part(self, vector: Tensor, probe: Tensor, spread: Tensor) -> Tensor:
        """Each unit's answer to `probe`, laid out along `spread`. All other weights are zero."""
        weights, part = vector[self.weights].float().view(-1, len(probe)), torch.zeros_like(vector)
        part[self.weights] = (weights @ probe.to(weights)).outer(spread.to(weights)).ravel()
        return part

    def _strongest(self, updates: Tensor, whitening: Tensor, seed: int) -> Tensor:
        """What all of a client's inputs have in common, such as another scanner's offset, moves
        the weights just as it moves the biases. That part is left out."""
        weights = updates[:, self.weights].float().unflatten(1, (-1, len(whitening)))
        common = normalize(updates[:, self.biases].float())
        units = torch.randn(common.shape, generator=torch_generator(seed, "imprints")).to(common)
        whitening = whitening.to(common)

        def imprints_of(units: Tensor) -> Tensor:
            units = normalize(units - common * (units * common).sum(1, keepdim=True))
            return torch.matmul(units[:, None], weights)[:, 0] @ whitening

        found = imprints_of(units)
        for _ in range(ITERATIONS - 1):  # the power method
            found = imprints_of((weights @ (normalize(found) @ whitening.T)[:, :, None])[:, :, 0])
        return found.nan_to_num(0, 0, 0).cpu()


_FOUND: WeakKeyDictionary[Reference, InputLayer | None] = WeakKeyDictionary()


def input_layer(reference: Reference) -> InputLayer | None:
    """Its inputs do not change in training, so they are measured once."""
    if reference not in _FOUND:
        _FOUND[reference] = _find(reference)
    return _FOUND[reference]


def _find(reference: Reference) -> InputLayer | None:
    learner, examples, places, start = reference.learner, reference.examples, {}, 0
    width = math.prod(examples.schema.shape)
    classifies = type(reference.task) is Classification and examples.labels.ndim == 1
    if not (classifies and len(examples) >= SMALL and FEWEST_DIRECTIONS < width <= MOST_INPUTS):
        return None
    for key, slot in learner.layout.parameters.items():
        places[key] = slice(start, start := start + slot.size)
    for name, layer in learner.model.named_modules():
        keys = [f"{name}.{part}".lstrip(".") for part in ("weight", "bias")]
        fits = type(layer) is nn.Linear and layer.in_features == width and places.keys() >= {*keys}
        if fits and (inputs := _fixed_inputs(layer, reference)) is not None:
            labels = reference.first(MOST_EXAMPLES)[1].clamp(min=0).cpu()
            parts = slice(None), slice(len(inputs) // 2, None)
            whole, half = (Whitening.of(inputs[part], labels[part]) for part in parts)
            enough = whole.directions >= FEWEST_DIRECTIONS
            return InputLayer(places[keys[0]], places[keys[1]], whole, half) if enough else None
    return None


@torch.enable_grad()
def _fixed_inputs(layer: nn.Module, reference: Reference) -> Tensor | None:
    """What the layer gets for each example, if that depends on nothing that trains."""
    given: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, arguments: given.extend(arguments)):
        count = len(reference.model()(reference.first(MOST_EXAMPLES)[0]))
    fixed = all(one.ndim == 2 and not one.requires_grad for one in given)
    return torch.cat(given).float().cpu() if fixed and sum(map(len, given)) == count else None
