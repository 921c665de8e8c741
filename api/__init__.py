"""Run FedThorn from Python. The commands do no more than call these."""

from fedthorn.api.comparisons import Grid, compare
from fedthorn.api.exporting import export
from fedthorn.api.models import Model, load_model
from fedthorn.api.purifying import purify
from fedthorn.api.runs import Run, simulate
from fedthorn.core.errors import InputError, RunError
from fedthorn.server.observers import Observer, RunStart
from fedthorn.server.records import RoundRecord

__all__ = [
    "Grid",
    "InputError",
    "Model",
    "Observer",
    "RoundRecord",
    "Run",
    "RunError",
    "RunStart",
    "compare",
    "export",
    "load_model",
    "purify",
    "simulate",
]
