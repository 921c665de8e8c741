"""Trying a model under privacy, if the scenario asks for that."""

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.data.examples import Examples
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.trial import constant_buffers


def check_privacy(scenario: Scenario, learner: Learner, examples: Examples) -> None:
    if scenario.private:
        from fedthorn.core.privacy.trial import check_private  # Opacus is slow to import

        changing = learner.layout.buffers.keys() - constant_buffers(learner, examples).keys()
        check_private(learner, examples, changing)
