"""Flower Strategies that withstand lying clients, and what it takes to write a rule or a method."""

# ruff: noqa: F405 (the names in __all__ that come from builtin)

from importlib import import_module
from typing import TYPE_CHECKING

from fedthorn.core.training.weights import Layout, Weights
from fedthorn.strategies.functional import aggregate, make_rule
from fedthorn.strategies.methods.base import Aggregated, LocalTraining, Method, Reply, Trained
from fedthorn.strategies.rules.base import Context, ExpectsAttackers, Rule, Verdict
from fedthorn.strategies.transforms.base import Mix, Transform

if TYPE_CHECKING:
    from fedthorn.strategies.builtin import *  # noqa: F403
    from fedthorn.strategies.strategy import RuleStrategy
else:
    # They load Flower and every rule, which most commands do not need.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.builtin"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Aggregated",
    "Bulyan",
    "CenteredClipping",
    "Context",
    "DnC",
    "ExpectsAttackers",
    "FLTrust",
    "Faba",
    "FedAvg",
    "FedProx",
    "Flame",
    "FoolsGold",
    "GeoMedian",
    "Krum",
    "Layout",
    "LocalTraining",
    "Median",
    "Method",
    "Mix",
    "MultiKrum",
    "Oracle",
    "ReferenceSearch",
    "Reply",
    "Rule",
    "RuleStrategy",
    "ServerOnly",
    "SignGuard",
    "Thorn",
    "ToFi",
    "Trained",
    "Transform",
    "TrimmedMean",
    "Verdict",
    "Weights",
    "Zeno",
    "aggregate",
    "make_rule",
]
