"""The model card: where an exported model comes from, how good it is, and what privacy it cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from fedthorn.core.audit.chain import line_sha256
from fedthorn.core.audit.receipts import is_site_folder
from fedthorn.core.checksums import file_sha256
from fedthorn.core.config.catalog import is_pretrained, short_name
from fedthorn.core.config.objects import PREFIX
from fedthorn.core.config.topology import topology_of
from fedthorn.core.files import last_line, read_json
from fedthorn.core.metrics import METRICS, leading_metric
from fedthorn.core.tasks.base import Task
from fedthorn.core.tasks.multi_label import MultiLabel
from fedthorn.core.training.site_scores import SCORES, SiteScores
from fedthorn.server.export.markdown import literal, literals, table
from fedthorn.server.records import Record
from fedthorn.server.run_folder import RunFolder
from fedthorn.server.stored_model import StoredModel
from fedthorn.server.summary import totals


@dataclass(frozen=True)
class Card:
    """It has no path, secret or list of sites, since it goes wherever the model goes."""

    folder: RunFolder
    stored: StoredModel
    summary: Record
    """For a run that has not finished, the totals of its rounds so far."""

    @classmethod
    def of(cls, folder: RunFolder, stored: StoredModel) -> "Card":
        if not (summary := folder.summary_if_any()):
            records, simulated = folder.rounds(), folder.roster().simulated
            summary = totals(stored.scenario, records, simulated=simulated)
            summary |= {"rounds": len(records), "unfinished": True}
        return cls(folder, stored, summary)

    def text(self, usage: Sequence[str], facts: Mapping[str, str], difference: float) -> str:
        made = f"FedThorn {version('fedthorn')}, which found it within {difference:.1g} of "
        made += "`fedthorn predict` on trial inputs"
        rows = {**self._origin(), **facts, "Exported by": made}
        paragraphs = [
            *("# Model card", table(["", ""], rows.items()), *usage),
            *("## Scores", *(self._sites_scores() if self._is_of_site else self._scores())),
            *("## Privacy", self._privacy(), "## Audit", self._audit()),
        ]
        return "\n\n".join(paragraphs) + "\n"

    @property
    def _is_of_site(self) -> bool:
        return is_site_folder(self.folder.path)

    def _origin(self) -> dict[str, str]:
        stored, summary, scenario = self.stored, self.summary, self.stored.scenario
        model = _without_folders(scenario.model.name)
        model += f", with LoRA of rank {scenario.model.lora}" * bool(scenario.model.lora)
        if len(models := topology_of(scenario).models) > 1:
            model = f"FedTA's {models[0]}, {_without_folders(scenario.model.teacher or '')}"
        rounds = f"{summary['rounds']:,} rounds"
        if not self._is_of_site:
            rule = _without_folders(scenario.strategy.name)
            rounds += f" with {scenario.federation.clients:,} clients, under {rule}"
        remarks = {
            ", so far: the run has not finished": "unfinished" in summary,
            f". The model is that of round {summary.get('best_round')}": "best_round" in summary,
            ". It started from an earlier run's model": "from_run" in summary,
            ". The model was then purified": "purified" in summary,
            ". Purifying cost too much, so the model is not purified": "not_purified" in summary,
            ". A site then made the model its own": stored.is_personal,
        }
        rows = {"Task": str(stored.task), "Model": model}
        rows["Training"] = rounds + "".join(text for text, holds in remarks.items() if holds)
        if digest := summary.get("model_sha256"):
            rows["The run's `model_sha256`"] = literal(digest)
        return rows

    def _scores(self) -> list[str]:
        figures = self.stored.figures
        if not (names := [name for name in METRICS if name in figures]):
            return ["The run has not scored a model yet."]
        leading, ends = leading_metric(figures), figures.get("interval") or ()
        rows = [
            [
                METRICS[name].title,
                METRICS[name].text(figures[name]),
                " to ".join(map(METRICS[name].text, ends)) * (name == leading),
            ]
            for name in sorted(names, key=lambda name: name != leading)
        ]
        size = f" of {figures['examples']:,} examples" if "examples" in figures else ""
        when = ", at the latest evaluation of this model or an earlier one" * (
            "unfinished" in self.summary
        )
        header = ["Metric", "Score", "95% interval"]
        return [f"On the run's test set{size}{when}:", table(header, rows), *_in_detail(figures)]

    def _sites_scores(self) -> list[str]:
        file = self.folder.path / SCORES
        if not file.exists() or not (scores := read_json(file, SiteScores)).models:
            return ["This site held no data out. The server's model card has the run's scores."]
        metrics = scores.models[scores.uses if self.stored.is_personal else "shared"].items()
        rows = [[METRICS[name].title, METRICS[name].text(one.value)] for name, one in metrics]
        caveats = [f"{one.capitalize()}." for one in scores.caveats()]
        held_out = f"On this site's {scores.examples:,} held-out examples:"
        return [held_out, table(["Metric", "Score"], rows), *caveats]

    def _privacy(self) -> str:
        if not (privacy := self.summary.get("privacy")):
            return (
                "No privacy was counted. The model was trained without differential privacy, and "
                "may reveal something of its training data."
            )
        spent = f"epsilon {privacy['epsilon']:.3g}"
        spent += f" at delta {privacy['delta']:g}" if "delta" in privacy else ""
        if self._is_of_site:
            tuned = " Epsilon does not cover what a site does to make the model its own."
            return f"This site has spent {spent}." + tuned * self.stored.is_personal
        text = (
            f"By their own counts, {len(privacy['sites']):,} of the "
            f"{self.stored.scenario.federation.clients:,} sites spent at most {spent}. That covers "
            "their data, but neither the server's own nor that behind any starting weights."
        )
        rehearsal = (
            " **This was a simulation, whose noise follows from its seed and hides nothing.**"
        )
        if "from_run" in self.summary:
            text += " The run started from an earlier model, whose training those counts may omit."
        return text + rehearsal * bool(privacy.get("rehearsal"))

    def _audit(self) -> str:
        file = self.folder.audit_file
        if self._is_of_site and (head := self.summary.get("head")):
            return f"The audit log's hash that came with the final model is {literal(head)}."
        if not (line := last_line(file)):
            return "The folder has no audit log. Only a deployed run's server keeps one."
        return (
            f"The audit log's last hash is `{line_sha256(line)}`, and the SHA-256 of the whole "
            f"file is `{file_sha256(file)}`. `fedthorn verify` checks the log, and shows the first."
        )


def rule_for_classes(task: Task) -> str:
    if isinstance(task, MultiLabel):
        return "The prediction is each label whose probability is above 0.5"
    if task.threshold is None:
        return "The prediction is the most probable class"
    positive = literal(task.signature.positive or task.classes[-1])
    return f"The prediction is {positive} if its probability is at least {task.threshold!r}"


def meaning_of_number(task: Task) -> str:
    signature = task.signature
    if signature.event:
        return f"The log hazard of {literal(signature.event)}. A higher one means a higher risk"
    if signature.labels_as_given:
        return "The model's own output, as the run's loss took it"
    return f"{literals(signature.targets or [signature.label or 'label'])}, in the data's own unit"


def _in_detail(figures: Record) -> list[str]:
    """A table of the classes' or the outputs' own scores, if they have any."""
    recall = {name: {"recall": one} for name, one in figures.get("recall", {}).items()}
    if not (parts := recall or figures.get("by_class") or figures.get("by_output")):
        return []
    shown = METRICS | {"recall": METRICS["accuracy"]}
    names = list(next(iter(parts.values())))
    titles = [METRICS[name].title if name in METRICS else name for name in names]
    rows = [[literal(part), *(shown[n].text(own[n]) for n in names)] for part, own in parts.items()]
    return [table(["", *titles], rows)]


def _without_folders(name: str) -> str:
    hub, _, source = name.partition(":")
    if is_pretrained(name) and Path(source).is_absolute():
        return literal(f"{hub}:{Path(source).name}")
    return literal(short_name(name).removeprefix(PREFIX))
