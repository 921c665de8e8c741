"""A finished run folder, copied with its models purified."""

from operator import itemgetter

import torch

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.stored import dump_scenario
from fedthorn.core.data.splits import load_splits
from fedthorn.core.errors import InputError, RunError
from fedthorn.server.evaluation import Evaluator
from fedthorn.server.purify.account import why_not
from fedthorn.server.purify.purifier import Progress, Purifier
from fedthorn.server.records import Record
from fedthorn.server.results import Results
from fedthorn.server.run_folder import RunFolder
from fedthorn.server.stored_model import load_results

OF_THE_OLD_MODEL = {"format", "not_purified", "personal", "sites", "threshold"}


def purify_run(source: RunFolder, out: RunFolder, scenario: Scenario, progress: Progress) -> Record:
    """`scenario` is the run's own, with its `[purify]` and wherever its data is now."""
    summary = source.summary()
    torch.set_num_threads(scenario.servers_threads)
    splits = load_splits(scenario, source.schema())
    source.check_data(splits.fingerprints(scenario))
    evaluator = Evaluator(scenario, splits, itemgetter(0))
    source.check_start(evaluator.start_sha256)
    purifier = Purifier(scenario, splits, progress)
    models = load_results(source, scenario)
    if summary["loss"] is None:
        raise InputError(f"the model of {source.path} is ruined: its loss is not finite")
    results = Results.of(models, evaluator).purified(purifier)
    if "not_purified" in results.figures:
        cure = "Give more clean inputs with --unlabelled, or raise --max-cost"
        raise RunError(f"{why_not(results.figures)}, so nothing was written. {cure}")
    with out.claimed():
        history = [source.schema_file, source.roster_file, source.rounds_file]
        history.append(source.checkpoint_file)
        files = {one.name: one.read_bytes() for one in history if one.exists()}
        out.restore(files | {out.scenario_file.name: dump_scenario(scenario).encode()})
        kept = {key: value for key, value in summary.items() if key not in OF_THE_OLD_MODEL}
        out.write_summary(kept | results.save(out))
    return out.summary()
