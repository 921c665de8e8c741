"""How many CPU threads a simulated run takes, if its scenario does not say.

They change a result's last bits, so the choice rests on sizes, and on no clock.
"""

import joblib
import numpy as np
import torch

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.stored import read_stored
from fedthorn.core.config.topology import topology_of
from fedthorn.core.data.examples import Examples
from fedthorn.core.training.footprint import activation_bytes
from fedthorn.core.training.models import build_model
from fedthorn.server.run_folder import RunFolder

BYTES_PER_THREAD = 1 << 19
"""Of a batch's activations. With less, a further thread gains nothing."""


def cores_here() -> int:
    """No more than `OMP_NUM_THREADS`, or the calling program, allows."""
    return int(min(joblib.cpu_count(), torch.get_num_threads()))


def with_threads(scenario: Scenario, examples: Examples, folder: RunFolder, cores: int) -> Scenario:
    if "threads" in scenario.train.model_fields_set:
        return scenario
    if folder.scenario_file.exists():
        begun = read_stored(folder.scenario_file)
        clients, server = begun.train.threads, begun.server.threads
    else:
        size = _batch_bytes(scenario, examples) if cores > 1 else 0
        clients, server = threads_for(size, topology_of(scenario).members_per_round, cores)
    scenario = scenario.with_section("server", threads=scenario.server.threads or server)
    return scenario.with_section("train", threads=clients)


def threads_for(batch_bytes: int, clients: int, cores: int) -> tuple[int, int]:
    """For each of a round's clients, who share the cores, and for the server, who has them all.

    Processes come first: two train twice as fast as one, and two threads a third faster at best.
    """
    useful = max(1, min(cores, batch_bytes // BYTES_PER_THREAD))
    return min(useful, max(1, cores // clients)), useful


def _batch_bytes(scenario: Scenario, examples: Examples) -> int:
    try:
        model = build_model(scenario.model, examples.schema, scenario.seed)
        inputs, _ = examples.batch(rows := np.linspace(0, len(examples) - 1, 4, dtype=np.int64))
        return activation_bytes(model, inputs) * scenario.train.batch_size // len(rows)
    except Exception:  # the run's own trial of the model says what is wrong
        return 0
