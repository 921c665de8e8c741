"""`train.keep_state`."""

from dataclasses import replace

from fedthorn.strategies.methods.base import LocalTraining, Method, Reply, Trained
from fedthorn.strategies.state import State


class KeptOptimizer(Method):
    """Each client keeps its optimiser's state, such as its momentum, from round to round."""

    def before_training(self, local: LocalTraining, received: State, state: State) -> LocalTraining:
        return replace(local, optimizer_state=state)

    def after_training(
        self, local: LocalTraining, trained: Trained, received: State, state: State
    ) -> Reply:
        return Reply(trained.weights, state=trained.optimizer_state())
