"""Starting from an earlier run's model, with the kits that the sites already have.

A kit fixes the schema, and all of the model that never travels. The trained weights reach the
sites with the first round, as they do in any round, so a site needs to trust nothing new.
"""

import torch

from fedthorn.core.checksums import is_shared
from fedthorn.core.config.from_run import FROM_RUN
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.earlier import Earlier
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.header import key_of
from fedthorn.core.data.matching import Match
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.splits import load_splits
from fedthorn.core.errors import InputError
from fedthorn.core.log import log
from fedthorn.core.text import list_names
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.models import build_model
from fedthorn.core.training.trial import constant_buffers

CURE = (
    "run `fedthorn provision` on a scenario with model.from_run, and send the sites their new "
    "kits. Their privacy counts carry over, and so do keys of their own with --public-key"
)


def check_schema(scenario: Scenario, kits: Schema) -> None:
    """Sites read their data by their kits' schema, so the run and the new data must fit that."""
    if not (scenario.model.from_run and (earlier := Earlier.of(scenario.model, kits))):
        return
    if misfits := Match.of(earlier.schema, kits).misfits():
        raise _needs_kits(f"beside these kits, the earlier run {misfits[0]}")
    if news := Match.of(kits, earlier.schema).news():
        raise _needs_kits(f"the earlier run has {list_names(news)}, which these kits lack")
    wanted = _wanted_by_data(scenario) or kits
    match, others = Match.of(kits, wanted), {key_of(one.name) for one in kits.columns if one.other}
    if match.new_classes or match.new_columns or {*map(key_of, match.new_categories)} - others:
        raise _needs_kits(f"the data has {list_names(match.news())}, which these kits lack")
    if match.new_categories:
        new = list_names(match.news())
        log.warning('these kits lack %s, which counts as "other". To learn it, %s', new, CURE)


def as_in_kits(signature: str, scenario: Scenario, examples: Examples) -> str:
    """The run's signature as the sites give it, whose models have the kits' starting weights."""
    if not scenario.model.from_run:
        return signature
    schema, on_cpu = examples.schema, scenario.train.model_copy(update={"device": "cpu"})
    ours, theirs = (
        Learner.of(build_model(model, schema, scenario.seed), schema, on_cpu)
        for model in (scenario.model, scenario.model.model_copy(update={"from_run": None}))
    )
    frozen = {name for name, one in ours.model.named_parameters() if not one.requires_grad}
    held, kits = ours.model.state_dict(), theirs.model.state_dict()
    for name in sorted(frozen | constant_buffers(ours, examples).keys()):
        if is_shared(name) and not torch.equal(held[name], kits[name]):
            raise _needs_kits(f"{name} never travels, and the earlier run's is not these kits'")
    return signature.replace(ours.signature, theirs.signature, 1)


def _wanted_by_data(scenario: Scenario) -> Schema | None:
    """The schema that new kits would get. Any fault shows when the data is read by the old ones."""
    was_disabled, log.disabled = log.disabled, True
    try:
        return load_splits(scenario).schema
    except InputError:
        return None
    finally:
        log.disabled = was_disabled


def _needs_kits(why: str) -> Problems:
    return Problems((FROM_RUN, f"{why}; {CURE}"))
