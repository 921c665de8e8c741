"""One class for each example, and one logit for each class."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div

from fedthorn.core.config.limits import MAX_CLASSES
from fedthorn.core.config.scenario import DataSettings
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.cells import Cells, vocabulary
from fedthorn.core.errors import InputError
from fedthorn.core.tasks.base import Figures, Labels, Task


def focal(outputs: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy that discounts easy examples (gamma 2), for rare classes."""
    surprise = cross_entropy(outputs, labels, reduction="none")
    return ((1 - (-surprise).exp()).square() * surprise).mean()


class Classification(Task):
    losses = {"cross-entropy": cross_entropy, "focal": focal}

    @classmethod
    def describe(cls, labels: Sequence[Cells], data: DataSettings) -> dict[str, Any]:
        classes = data.classes or vocabulary(labels, "data.classes")
        if not 2 <= len(classes) <= MAX_CLASSES:
            problem = f"the labels have {len(classes):,} different values, not 2 to {MAX_CLASSES:,}"
            raise Problems(("data.classes", f"{problem}; list the classes, or check data.label"))
        return {"classes": classes}

    @property
    def classes(self) -> list[str]:
        return self.schema.classes or []

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def __str__(self) -> str:
        return f"{self.outputs:,} classes"

    def encode(self, labels: Cells) -> Labels:
        return labels.codes(self.classes, "classes")

    def class_counts(self, labels: Labels) -> dict[str, int]:
        counts = np.bincount(labels, minlength=self.outputs).tolist()
        return dict(zip(self.classes, counts, strict=True))

    def soft_loss(self, outputs: Tensor, taught: Tensor, temperature: float) -> Tensor:
        own, target = ((one / temperature).log_softmax(1) for one in (outputs, taught))
        return temperature**2 * kl_div(own, target, reduction="batchmean", log_target=True)

    def measure(self, outputs: Tensor, labels: Labels, *, in_full: bool) -> Figures:
        correct = outputs.argmax(1).numpy() == labels
        figures: Figures = {"accuracy": float(correct.mean())}
        if in_full:
            recall = {
                self.classes[c]: float(correct[labels == c].mean()) for c in np.unique(labels)
            }
            figures |= {
                "balanced_accuracy": sum(recall.values()) / len(recall),
                "recall": recall,
                "auroc": _auroc(outputs.double().softmax(1).numpy(), labels),
            }
        return figures

    def predictions(self, outputs: Tensor) -> dict[str, Sequence[str]]:
        chances = zip(self.classes, outputs.softmax(1).numpy().T, strict=True)
        return {
            "prediction": [self.classes[chosen] for chosen in outputs.argmax(1).tolist()],
            **{f"p({name})": [f"{one:.6g}" for one in column] for name, column in chances},
        }

    def flipped(self, labels: Tensor) -> Tensor:
        return self.outputs - 1 - labels

    def random_labels(self, like: Tensor, generator: torch.Generator) -> Tensor:
        return torch.randint(self.outputs, like.shape, generator=generator).to(like)

    @staticmethod
    def margins(outputs: Tensor, labels: Tensor) -> Tensor:
        """For each class present, its mean margin over the others, taken both ways."""
        if labels.is_floating_point():
            shapes = f"outputs of shape {list(outputs.shape)} and labels of {list(labels.shape)}"
            raise InputError(
                f"thorn needs class numbers, or a target for each output, not {shapes}"
            )
        outputs, labels = outputs.cpu().double().movedim(1, -1).flatten(0, -2), labels.cpu().ravel()
        classes, members, counts = labels.unique(return_inverse=True, return_counts=True)
        sums = outputs.new_zeros(len(classes), len(classes))
        means = sums.index_add_(0, members, outputs[:, classes]) / counts[:, None]
        margins = means.diagonal()[:, None] - means
        return torch.sum(margins + margins.T, 1) / max(1, 2 * (len(classes) - 1))

    @staticmethod
    def ignorance(outputs: Tensor, labels: Tensor) -> float:
        """One less Cohen's kappa."""
        predicted, labels = outputs.argmax(1).flatten().cpu(), labels.flatten().cpu()
        guesses, truths = (one.bincount(minlength=outputs.shape[1]) for one in (predicted, labels))
        blind_errors = len(labels) - float(guesses @ truths) / len(labels)
        return min(1.0, int((predicted != labels).sum()) / max(1.0, blind_errors))


def _auroc(probabilities: NDArray[Any], labels: Labels) -> float | None:
    """Each class against the rest, averaged over the classes that are present."""
    from sklearn.metrics import roc_auc_score

    present = np.unique(labels)
    if len(present) < 2 or not np.isfinite(probabilities).all():
        return None
    return float(np.mean([roc_auc_score(labels == c, probabilities[:, c]) for c in present]))
