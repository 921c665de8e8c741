"""Each built-in rule as a Flower Strategy of its own name."""

from typing import Any, ClassVar

from torch import nn
from torch.utils.data import Dataset

from fedthorn.core.catalog import STRATEGIES
from fedthorn.strategies.strategy import RuleStrategy


class NamedStrategy(RuleStrategy):
    """Takes its rule's parameters beside the arguments of `RuleStrategy`."""

    rule_name: ClassVar[str]

    def __init_subclass__(cls, rule: str | None = None) -> None:
        if rule is not None:
            cls.rule_name = rule

    def __init__(
        self, model: nn.Module | None = None, reference: Dataset[Any] | None = None, **options: Any
    ) -> None:
        kind = STRATEGIES.load(self.rule_name)
        parameters = {key: options.pop(key) for key in kind.model_fields if key in options}
        super().__init__(kind.parse(parameters), model, reference, **options)


class Thorn(NamedStrategy, rule="thorn"):
    """`Thorn(model, reference)`"""


class ToFi(NamedStrategy, rule="tofi"):
    """`ToFi(model, reference, tau=0.8, zeta=2.0, b=1.0, distance="rms")`"""


class ReferenceSearch(NamedStrategy, rule="reference-search"):
    """`ReferenceSearch(model, reference, steps=20)`"""


class FedAvg(NamedStrategy, rule="fedavg"):
    """`FedAvg(weighted=False, cap=3.0)`"""


class FedProx(NamedStrategy, rule="fedprox"):
    """`FedProx(mu=0.01)`"""


class Krum(NamedStrategy, rule="krum"):
    """`Krum(f=...)`"""


class GeoMedian(NamedStrategy, rule="geomedian"):
    """`GeoMedian(tolerance=1e-6)`"""


class Faba(NamedStrategy, rule="faba"):
    """`Faba(f=...)`"""


class Zeno(NamedStrategy, rule="zeno"):
    """`Zeno(model, reference, f=..., rho=0.0005)`"""


class Median(NamedStrategy, rule="median"):
    """`Median()`"""


class TrimmedMean(NamedStrategy, rule="trimmed-mean"):
    """`TrimmedMean(f=...)`"""


class MultiKrum(NamedStrategy, rule="multi-krum"):
    """`MultiKrum(f=...)`"""


class Bulyan(NamedStrategy, rule="bulyan"):
    """`Bulyan(f=...)`"""


class CenteredClipping(NamedStrategy, rule="centered-clipping"):
    """`CenteredClipping(radius=1.0, steps=3)`"""


class FLTrust(NamedStrategy, rule="fltrust"):
    """`FLTrust(model, reference)`"""


class Oracle(NamedStrategy, rule="oracle"):
    """`Oracle(attackers=...)`"""


class ServerOnly(NamedStrategy, rule="server-only"):
    """`ServerOnly(model, reference)`"""
