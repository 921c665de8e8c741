"""Flower Strategies that withstand lying clients, and what it takes to write a rule or a method."""

from fedthorn.core.training.weights import Layout, Weights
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
from fedthorn.strategies.methods.base import Aggregated, LocalTraining, Method, Reply, Trained
from fedthorn.strategies.rules.base import Context, ExpectsAttackers, Rule, Verdict
from fedthorn.strategies.strategy import RuleStrategy
from fedthorn.strategies.transforms.base import Mix, Transform

__all__ = [
    "Aggregated",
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
