"""A run's final models, with their figures."""

from dataclasses import dataclass
from typing import Self

import safetensors.torch

from fedthorn.core.checksums import tensors_sha256
from fedthorn.core.data.inherited import as_metadata
from fedthorn.core.files import replace_file
from fedthorn.core.training.finetuning import save_adapter
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.weight_files import tensors_in
from fedthorn.core.training.weights import Weights
from fedthorn.server.evaluation import Evaluator, Measured, Models
from fedthorn.server.purify.purifier import Purifier
from fedthorn.server.records import Record
from fedthorn.server.run_folder import RunFolder


@dataclass(frozen=True)
class Results:
    models: Models
    evaluator: Evaluator
    measured: dict[str, Measured]
    figures: Record
    """Their part of the summary."""

    @classmethod
    def of(cls, models: Models, evaluator: Evaluator) -> Self:
        measured = evaluator.measure(models)
        return cls(models, evaluator, measured, evaluator.record(measured, in_full=True))

    def purified(self, purifier: Purifier) -> Self:
        models, facts = purifier(self.models)
        fresh = self.of(models, self.evaluator)
        old, new = (next(iter(one.measured.values())).test for one in (self, fresh))
        facts |= {"changed": old.difference(new), "before": self.figures}
        fresh.figures["purified"] = facts
        return fresh

    def save(self, folder: RunFolder) -> Record:
        """Writes the models and the bootstrap samples, and gives their part of the summary."""
        metadata = as_metadata(self.evaluator.splits.schema)
        facts = {
            name: _save_model(folder, name, *model, metadata) for name, model in self.models.items()
        }
        main, figures = next(iter(facts)), self.figures | self.evaluator.baseline(self.measured)
        if main != "model":
            replace_file(folder.model_file(), folder.model_file(main).read_bytes())
        if "models" in figures:
            figures["models"] = {n: one | facts[n] for n, one in figures["models"].items()}
        folder.write_samples(self.evaluator.samples(self.measured))
        return figures | facts[main]


def _save_model(
    folder: RunFolder, name: str, learner: Learner, weights: Weights, metadata: dict[str, str]
) -> Record:
    learner.write(weights)
    state = tensors_in(learner.model.state_dict())
    replace_file(folder.model_file(name), safetensors.torch.save(state, metadata))
    save_adapter(learner.model, folder.adapter_folder(name))
    size = sum(parameter.numel() for parameter in learner.model.parameters())
    return {"model_sha256": tensors_sha256(state), "parameters": size}
