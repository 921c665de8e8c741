"""A run's final models, with their figures."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import inf
from statistics import fmean
from typing import Self

import safetensors.torch

from fedthorn.core.checksums import tensors_sha256
from fedthorn.core.data.earlier import as_metadata
from fedthorn.core.files import replace_file
from fedthorn.core.metrics import METRICS
from fedthorn.core.tasks.base import finite
from fedthorn.core.training.finetuning import save_adapter
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.personal_file import OwnModel
from fedthorn.core.training.scoring import Scores
from fedthorn.core.training.site_scores import SiteScores
from fedthorn.core.training.weight_files import tensors_in
from fedthorn.core.training.weights import Weights
from fedthorn.server.evaluation import Evaluator, Measured, Models
from fedthorn.server.purify.purifier import Purifier
from fedthorn.server.records import Record
from fedthorn.server.run_folder import RunFolder


@dataclass(frozen=True)
class SiteResult:
    """What a simulated site comes to. A deployed server never learns it."""

    client: int
    scores: SiteScores
    model: OwnModel


@dataclass(frozen=True)
class Results:
    models: Models
    evaluator: Evaluator
    measured: dict[str, Measured]
    figures: Record
    """Their part of the summary."""

    @classmethod
    def of(
        cls, models: Models, evaluator: Evaluator, measured: dict[str, Measured] | None = None
    ) -> Self:
        measured = measured or evaluator.measure(models)
        return cls(models, evaluator, measured, evaluator.record(measured, in_full=True))

    def purified(self, purifier: Purifier) -> Self:
        """If that costs too much, they are the old models, and their figures say so."""
        models, facts = purifier(self.models)
        fresh = self.of(models, self.evaluator)
        pairs = zip(self.measured.values(), fresh.measured.values(), strict=True)
        cost = max(_cost(old.test, new.test, self.evaluator.metric) for old, new in pairs)
        if cost > purifier.max_cost:
            why = {"cost": finite(cost), "max_cost": purifier.max_cost}
            return replace(self, figures=self.figures | {"not_purified": why})
        old, new = (next(iter(one.measured.values())).test for one in (self, fresh))
        facts |= {"changed": old.difference(new), "cost": cost, "before": self.figures}
        fresh.figures["purified"] = facts
        return fresh

    def save(self, folder: RunFolder, sites: Iterable[SiteResult] = ()) -> Record:
        """Writes the models and the bootstrap samples, and gives their part of the summary."""
        metadata = as_metadata(self.evaluator.splits.schema)
        facts = {
            name: _save_model(folder, name, *model, metadata) for name, model in self.models.items()
        }
        main, figures = next(iter(facts)), self.figures | self.evaluator.baseline(self.measured)
        figures |= self.evaluator.beside_predecessor(self.measured)
        if main != "model":
            replace_file(folder.model_file(), folder.model_file(main).read_bytes())
        if "models" in figures:
            figures["models"] = {n: one | facts[n] for n, one in figures["models"].items()}
        return figures | facts[main] | self._save_scores(folder, sites)

    def _save_scores(self, folder: RunFolder, sites: Iterable[SiteResult]) -> Record:
        """The sites' own models are scored and hashed, but not kept: there may be thousands."""
        evaluator, (learner, _) = self.evaluator, next(iter(self.models.values()))
        tests = dict(enumerate(evaluator.splits.tests_by_site()))
        scores, hashes, on_tests = {}, {}, {}
        for site in sites:
            scores[site.client], model = site.scores, site.model
            if site.scores.uses in ("local", "tuned"):
                hashes[str(site.client)] = model.sha256(learner.layout)
                if len(tests.get(site.client, ())):
                    own = evaluator.splits.test.subset(tests[site.client])
                    on_tests[site.client] = Scores.of(learner, model.weights, own, model.threshold)
        folder.write_site_scores(scores)
        is_personal = bool(scores) and evaluator.scenario.has_personal_models
        folder.write_samples(evaluator.samples(self.measured, on_tests if is_personal else None))
        return {"personal": _overview([*scores.values()], hashes)} if is_personal else {}


def _cost(old: Scores, new: Scores, metric: str) -> float:
    """In points. Where the test set leaves the metric undefined, it goes by the loss."""
    name = "loss" if old.metric(metric) is None else metric
    before, after = old.metric(name), new.metric(name)
    if before is None or after is None or new.metric("loss") is None:
        return inf
    return round(METRICS[name].points_lost(before, after), 6)  # so that 0.02 is 2 points


def _overview(sites: list[SiteScores], hashes: dict[str, str]) -> Record:
    """The means are over the sites for which the leading metric is defined."""
    pairs = [
        [one.models[kind][one.metric].value for kind in ("shared", one.uses)]
        for one in sites
        if one.models
    ]
    facts: Record = {"sites": len(sites), "tuned": sum(one.uses == "tuned" for one in sites)}
    if defined := [pair for pair in pairs if None not in pair]:
        means = map(fmean, zip(*defined, strict=True))
        facts["held_out"] = dict(zip(("shared", "personal"), means, strict=True))
    return facts | {"sha256": hashes}


def _save_model(
    folder: RunFolder, name: str, learner: Learner, weights: Weights, metadata: dict[str, str]
) -> Record:
    learner.write(weights)
    state = tensors_in(learner.model.state_dict())
    replace_file(folder.model_file(name), safetensors.torch.save(state, metadata))
    save_adapter(learner.model, folder.adapter_folder(name))
    size = sum(parameter.numel() for parameter in learner.model.parameters())
    return {"model_sha256": tensors_sha256(state), "parameters": size}
