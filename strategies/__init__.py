"""Flower Strategies that withstand lying clients, and what it takes to write a rule."""

from fedthorn.strategies.builtin import (
    Bulyan,
    CenteredClipping,
    Faba,
    FedAvg,
    FedProx,
    Flame,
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
from fedthorn.strategies.functional import aggregate, make_rule
from fedthorn.strategies.rules.base import Context, ExpectsAttackers, Rule, Verdict
from fedthorn.strategies.strategy import RuleStrategy
from fedthorn.strategies.transforms.base import Mix, Transform

__all__ = [
    "Bulyan",
    "CenteredClipping",
    "Context",
    "ExpectsAttackers",
    "FLTrust",
    "Faba",
    "FedAvg",
    "FedProx",
    "Flame",
    "GeoMedian",
    "Krum",
    "Median",
    "Mix",
    "MultiKrum",
    "Oracle",
    "ReferenceSearch",
    "Rule",
    "RuleStrategy",
    "ServerOnly",
    "Thorn",
    "ToFi",
    "Transform",
    "TrimmedMean",
    "Verdict",
    "Zeno",
    "aggregate",
    "make_rule",
]
