"""Thorn's constants, which serve every data set. docs/thorn.md gives the reason for each."""

from math import inf
from typing import NamedTuple

EVIDENCE = 2.0
"""The standard errors from which Thorn departs from the plain mean."""


class Constants(NamedTuple):
    """An ablation sets some of them to values at which their part does nothing."""

    least_confidence: float = 0.1
    tolerance: float = 0.1
    own_noise: float = 0.25
    longest: float = 2.0
    absurd: float = 20.0
    memory: float = 0.75
    pardon: float = 0.01
    most_doubt: float = 2 * EVIDENCE**2
    sharpness: float = 8.0
    waiver: float = 2.0
    half_weight: float = 150.0
    largest_claim: float = 10.0
    furthest: float = 2.0
    learnt_by_heart: float = 5.0
    slack: float = 0.01
    floor: float = EVIDENCE
    least_noise: float = 1 / waiver
    effort: float = 1


ABLATIONS = {
    "calibration": Constants(least_confidence=1),
    "refusal": Constants(tolerance=inf, absurd=inf),
    "clip": Constants(longest=inf),
    "trust": Constants(most_doubt=0),
    "likeness": Constants(sharpness=1e6),
    "variance": Constants(least_noise=inf),
    "effort": Constants(effort=0),
    "size": Constants(half_weight=0),
    "check": Constants(slack=inf),
    "server": Constants(furthest=0, floor=inf),
    "hold-out": Constants(learnt_by_heart=inf),
    "floor": Constants(floor=inf),
}
