"""A perceptron for `digits` with as many parameters as the variable PARAMETERS says."""

import os

from torch import nn


def perceptron() -> nn.Module:
    width = round((int(os.environ["PARAMETERS"]) + 38**2) ** 0.5) - 38
    hidden = [nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 10))
