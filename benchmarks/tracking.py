"""What TensorBoard and MLflow add to a round of lenet on MNIST.

The run and the trackers' processes share one core, so all the work of tracking counts.
"""

import logging
import os
import tempfile
import time
from pathlib import Path

from each_round import EachRound
from harness import Figures, arguments, mnist_pairs, ratio

from fedthorn.core.resolver import load_scenario
from fedthorn.core.training.process import keep_freed_memory
from fedthorn.simulation.run import simulate


def later_rounds(*pairs: str) -> Figures:
    """The mean of the later half, in which the trackers are up and send every two seconds."""
    ends: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
        clock = EachRound(lambda record: ends.append(time.perf_counter()))
        simulate(load_scenario(None, pairs), Path(folder, "run"), engine="local", observers=[clock])
    steady = ends[len(ends) // 2 : -1]  # the last round is evaluated
    return {"round": (steady[-1] - steady[0]) / (len(steady) - 1)}


options = arguments(__doc__)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
keep_freed_memory()
logging.disable(logging.INFO)
for clients, sampled, rounds in [(10, 10, 50), (100, 10, 50), (1000, 100, 10)]:
    setting = [*mnist_pairs(options.data), "model.name=lenet", f"rounds={rounds}"]
    setting += [f"federation.clients={clients}", f"federation.per_round={sampled}"]
    plain, tracked = [], []
    for _ in range(options.repeats):
        plain.append(later_rounds(*setting))
        tracked.append(later_rounds(*setting, "track.to=tensorboard,mlflow"))
    ratio(f"A round with {sampled} of {clients:,} clients: tracked / not", tracked, plain, "round")
