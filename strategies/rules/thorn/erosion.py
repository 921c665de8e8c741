"""How much of what the model knows an update undoes.

A client that holds few classes shifts the outputs towards those, for every input alike. That ruins
its loss on the reference set, but leaves the classes as far apart as they were. False labels
pull them together.
"""

from torch import Tensor

from fedthorn.core.tasks.base import Task

LEAST_MARGIN = 1.0
"""Losing a share of a smaller margin says nothing: the model had not learnt it yet."""


def erosion(task: Task, before: Tensor, after: Tensor, labels: Tensor) -> float:
    """The largest share of its margin that a class loses, between two sets of outputs."""
    had = task.margins(before, labels)
    return float(((had - task.margins(after, labels)) / had.clamp(min=LEAST_MARGIN)).max())
