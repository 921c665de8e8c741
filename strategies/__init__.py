"""Flower Strategies that withstand lying clients, and what it takes to write a rule."""

from importlib import import_module
from typing import TYPE_CHECKING

from fedthorn.strategies.functional import aggregate
from fedthorn.strategies.rules.base import Context, ExpectsAttackers, Rule, Verdict

if TYPE_CHECKING:
    from fedthorn.strategies.named import (
        Bulyan,
        CenteredClipping,
        Faba,
        FedAvg,
        FedProx,
        FLTrust,
        GeoMedian,
        Krum,
        Median,
        MultiKrum,
        Oracle,
        ReferenceSearch,
        ServerOnly,
        Thorn,
        ToFi,
        TrimmedMean,
        Zeno,
    )
    from fedthorn.strategies.strategy import RuleStrategy

__all__ = [
    "Bulyan",
    "CenteredClipping",
    "Context",
    "ExpectsAttackers",
    "FLTrust",
    "Faba",
    "FedAvg",
    "FedProx",
    "GeoMedian",
    "Krum",
    "Median",
    "MultiKrum",
    "Oracle",
    "ReferenceSearch",
    "Rule",
    "RuleStrategy",
    "ServerOnly",
    "Thorn",
    "ToFi",
    "TrimmedMean",
    "Verdict",
    "Zeno",
    "aggregate",
]


def __getattr__(name: str) -> object:
    # The Strategies bring in Flower and torch, which checking a scenario does without.
    if name in __all__:
        return getattr(import_module("fedthorn.strategies.named"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
