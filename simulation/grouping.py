"""Putting devices whose updates are alike under one assistant."""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits

from fedthorn.core.seeds import derive
from fedthorn.simulation.population import Population

COORDINATES = 4096
"""How many of an update's last values are compared: the output layer shows a device's labels."""


def by_similarity(population: Population) -> list[int]:
    """Each device's assistant, in groups of equal size, from one trial round on every device."""
    scenario, learner = population.scenario, population.new_learner()
    start, seed = learner.read(), derive(scenario.seed, "grouping")
    updates = np.zeros((len(population.shards), min(COORDINATES, len(start.vector))))
    for device, shard in enumerate(population.shards):
        if len(shard):
            batches = learner.batches(population.train.subset(shard), scenario.train, seed)
            trained = learner.train(start, batches, scenario.train, seed)
            updates[device] = (
                (trained.vector - start.vector)[-COORDINATES:].nan_to_num(0, 0, 0).numpy()
            )

    groups = scenario.federation.assistants
    with threadpool_limits(1):  # sums in one order, so that a resumed run finds the same groups
        distances = KMeans(groups, n_init=4, random_state=0).fit_transform(normalize(updates))
    room = np.bincount(np.arange(len(updates)) % groups)
    assistants = [-1] * len(updates)
    for device, group in zip(
        *np.unravel_index(distances.argsort(None), distances.shape), strict=True
    ):
        if assistants[device] < 0 and room[group]:
            assistants[device] = int(group)
            room[group] -= 1
    return assistants
