"""How good a model is on some examples."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedthorn.core.data.examples import Examples
from fedthorn.core.data.schema import Schema
from fedthorn.core.learner import Learner
from fedthorn.core.losses import Loss
from fedthorn.core.weights import Weights


def evaluate(
    learner: Learner, weights: Weights, examples: Examples, *, in_full: bool = False
) -> dict[str, Any]:
    outputs = learner.outputs(weights, examples)
    return measure(outputs, examples.labels, examples.schema, learner.loss, in_full=in_full)


def measure(
    outputs: torch.Tensor, truth: NDArray[Any], schema: Schema, criterion: Loss, *, in_full: bool
) -> dict[str, Any]:
    """`loss` with `accuracy` or `rmse`; in full, also the measures for unbalanced classes.

    A figure that is not finite, as from a ruined model, is `None`.
    """
    labels = torch.tensor(truth)
    loss = finite(criterion(outputs, labels).item())
    if schema.classes is None:
        errors = (outputs.double().ravel() - labels.ravel()) * schema.target_std
        return {"rmse": finite(errors.square().mean().sqrt().item()), "loss": loss}

    correct = (outputs.argmax(1) == labels).numpy()
    figures: dict[str, Any] = {"accuracy": float(correct.mean()), "loss": loss}
    if in_full:
        present = np.unique(truth)
        recall = {schema.classes[c]: float(correct[truth == c].mean()) for c in present}
        figures |= {
            "balanced_accuracy": sum(recall.values()) / len(recall),
            "recall": recall,
            "auroc": _auroc(outputs.double().softmax(1).numpy(), truth),
        }
    return figures


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _auroc(probabilities: NDArray[Any], labels: NDArray[Any]) -> float | None:
    """Each class against the rest, averaged over the classes that are present."""
    from sklearn.metrics import roc_auc_score

    present = np.unique(labels)
    if len(present) < 2 or not np.isfinite(probabilities).all():
        return None
    return float(np.mean([roc_auc_score(labels == c, probabilities[:, c]) for c in present]))
