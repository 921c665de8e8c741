"""The losses that `train.loss` can name."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from fedthorn.core.data.schema import Schema
from fedthorn.core.settings import Problems

Loss = Callable[[Tensor, Tensor], Tensor]
"""From a batch's outputs and labels to their mean loss."""


def focal(outputs: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy that discounts easy examples (gamma 2), for rare classes."""
    surprise = functional.cross_entropy(outputs, labels, reduction="none")
    return ((1 - (-surprise).exp()).square() * surprise).mean()


def _on_numbers(loss: Loss) -> Loss:
    return lambda outputs, labels: loss(outputs.reshape(labels.shape), labels)


FOR_CLASSES: dict[str, Loss] = {"cross-entropy": functional.cross_entropy, "focal": focal}
FOR_NUMBERS: dict[str, Loss] = {
    "mse": _on_numbers(functional.mse_loss),
    "mae": _on_numbers(functional.l1_loss),
    "huber": _on_numbers(functional.huber_loss),
}


def choose_loss(name: str, schema: Schema) -> Loss:
    fitting = FOR_NUMBERS if schema.classes is None else FOR_CLASSES
    if name == "auto":
        return next(iter(fitting.values()))
    if name not in fitting:
        task = "regression" if schema.classes is None else "classification"
        raise Problems(("train.loss", f"{task} takes {', '.join(fitting)}, not {name}"))
    return fitting[name]
