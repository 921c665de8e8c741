"""A federation without an engine, whose parts a test can look into."""

from fedthorn.client.conduct import HONEST
from fedthorn.client.site import Site
from fedthorn.core.data.splits import load_splits
from fedthorn.core.resolver import load_scenario
from fedthorn.core.scratch import MemoryBudget
from fedthorn.simulation.engines.grid import CallGrid
from fedthorn.strategies.coordinator import FlatCoordinator
from fedthorn.strategies.methods.stack import own_methods


class Parties:
    """A server and its sites in one process, with a chance to change each reply on its way."""

    def __init__(self, *pairs):
        scenario = load_scenario(None, pairs)
        splits = load_splits(scenario)
        self.server = FlatCoordinator(scenario, splits, MemoryBudget())
        learner = self.server.learner
        shards, methods = splits.shards(scenario), own_methods(scenario, learner)
        self.sites = [
            Site(
                n, scenario, learner, splits.train.subset(rows), lambda *_: HONEST, methods=methods
            )
            for n, rows in enumerate(shards)
        ]

    def grid(self, change=lambda content: None):
        def carry(messages):
            kind = messages[0].metadata.message_type
            self.replies = [getattr(self.sites[m.metadata.dst_node_id], kind)(m) for m in messages]
            change(self.replies[0].content)
            self.uploads = [dict(reply.content) for reply in self.replies]  # the gate frees them
            return self.replies

        return CallGrid(range(len(self.sites)), carry)

    def run(self, *numbers, **change):
        return [self.server.run_round(number, self.grid(**change)) for number in numbers][-1]
