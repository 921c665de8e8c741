"""What an update shows of the inputs that made it.

A linear layer's update is a weighted sum of its inputs. So where such a layer reads the model's
inputs, a trigger of any shape leaves its imprint there.
"""

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from fedthorn.core.tasks.classification import Classification
from fedthorn.core.training.randomness import torch_generator
from fedthorn.strategies.reference import SMALL, Reference

MOST_EXAMPLES, MOST_INPUTS, FEWEST_DIRECTIONS = 500, 4096, 4
RIDGE = 0.05
"""The variance that every direction is taken to have at least, as a share of the mean one."""
ITERATIONS = 6


@dataclass(frozen=True)
class InputLayer:
    """A classifier's linear layer that reads its inputs, before any other that trains."""

    weights: slice
    biases: slice
    """Where they lie in an update."""
    whitening: Tensor
    """It measures an input in the examples' deviations, less what the classes' means explain."""
    colouring: Tensor
    """It leads back from there to an input."""
    directions: int
    """How many the classes' means leave."""
    optimism: float
    """How much longer a new example looks than those from which the whitening was made."""

    def imprints(self, updates: Tensor, seed: int) -> Tensor:
        """For each update, the whitened input that it holds most of, as long as that amount.

        What all of a client's inputs have in common, such as another scanner's offset, moves the
        weights just as it moves the biases. That part is left out.
        """
        weights = updates[:, self.weights].float().unflatten(1, (-1, len(self.whitening)))
        common = normalize(updates[:, self.biases].float())
        units = torch.randn(common.shape, generator=torch_generator(seed, "imprints"))
        for _ in range(ITERATIONS):  # the power method
            units = normalize(units - common * (units * common).sum(1, keepdim=True))
            found: Tensor = (units[:, None] @ weights)[:, 0] @ self.whitening
            units = (weights @ (normalize(found) @ self.whitening.T)[:, :, None])[:, :, 0]
        return found.nan_to_num(0, 0, 0)

    def without(self, update: Tensor, direction: Tensor) -> Tensor:
        """The update that the client's inputs would have made if they had lacked that imprint."""
        weights = update[self.weights].float().view(-1, len(direction))
        imprint = (weights @ (self.whitening @ direction)).outer(direction @ self.colouring)
        return update.slice_scatter(
            (weights - imprint).ravel().to(update), 0, self.weights.start, self.weights.stop
        )

    def in_one_input(self, directions: Tensor) -> Tensor:
        """For each unit direction, its highest cosine with the imprint of a single input."""
        return (directions @ normalize(self.whitening).T).abs().amax(1)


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
            return _measured(places[keys[0]], places[keys[1]], inputs, labels)
    return None


@torch.enable_grad()
def _fixed_inputs(layer: nn.Module, reference: Reference) -> Tensor | None:
    """What the layer gets for each example, if that depends on nothing that trains."""
    given: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, arguments: given.extend(arguments)):
        count = len(reference.model()(reference.first(MOST_EXAMPLES)[0]))
    fixed = all(one.ndim == 2 and not one.requires_grad for one in given)
    return torch.cat(given).float().cpu() if fixed and sum(map(len, given)) == count else None


def _measured(weights: slice, biases: slice, inputs: Tensor, labels: Tensor) -> InputLayer | None:
    whitening, colouring, directions = _whitening(inputs, labels)
    half, _, _ = _whitening(inputs[::2], labels[::2])
    new, known = (rows.norm(dim=1).median() for rows in (inputs[1::2] @ half, inputs @ whitening))
    if directions < FEWEST_DIRECTIONS or not known > 0:
        return None
    return InputLayer(weights, biases, whitening, colouring, directions, float(new / known))


def _whitening(inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, int]:
    _, sizes, axes = torch.linalg.svd(inputs - inputs.mean(0), full_matrices=False)
    variances, identity = sizes.square() / len(inputs), torch.eye(inputs.shape[1])
    ridge = max(1e-12, RIDGE * float(variances.sum()) / len(identity))

    def covariance_to(power: float) -> Tensor:
        gains = (variances + ridge) ** power - ridge**power
        return torch.addmm(identity, axes.T * gains, axes, beta=ridge**power)

    whitening = covariance_to(-0.5)
    sums = one_hot(labels).float().T @ inputs @ whitening
    _, sizes, means = torch.linalg.svd(sums, full_matrices=False)
    means = means[sizes > 1e-3 * sizes[0]]
    return whitening - whitening @ means.T @ means, covariance_to(0.5), len(identity) - len(means)
