"""Each built-in rule as a Flower Strategy. `RuleStrategy` documents the arguments they share."""

from typing import Any, Literal, Unpack

from torch import nn
from torch.utils.data import Dataset

from fedthorn.strategies.functional import make_rule
from fedthorn.strategies.strategy import RuleStrategy, StrategyOptions


class Thorn(RuleStrategy):
    """FedThorn's own defence, which needs a reference set but no honest majority.

    Args:
        tolerance: No longer acts.
        length: No longer acts.
        momentum: The most momentum. It is the share of the clients that a round leaves out.
        server_share: No longer acts.
        trigger_size: The share of an image's pixels that the search for a trigger may change.
        without: One of Thorn's steps to leave out, for an ablation.
    """

    def __init__(
        self,
        model: nn.Module,
        reference: Dataset[Any],
        *,
        tolerance: float = 0.35,
        length: float = 0.4,
        momentum: float = 0.7,
        server_share: float = 0.25,
        trigger_size: float = 0.02,
        without: str = "nothing",
        **options: Unpack[StrategyOptions],
    ) -> None:
        super().__init__(
            make_rule(
                "thorn",
                tolerance=tolerance,
                length=length,
                momentum=momentum,
                server_share=server_share,
                trigger_size=trigger_size,
                without=without,
            ),
            model,
            reference,
            **options,
        )


class ToFi(RuleStrategy):
    """Keeps the updates that do well on the reference set and resemble the last round's.

    Args:
        tau: A client is kept if `exp(-standardised loss)` is above this.
        zeta: A client is kept if `angle + b * distance` is below this.
        b: The weight of the distance against the angle, which is in radians.
        distance: `euclidean` is the form in the paper, which refuses honest clients too.
    """

    def __init__(
        self,
        model: nn.Module,
        reference: Dataset[Any],
        *,
        tau: float = 0.8,
        zeta: float = 2.0,
        b: float = 1.0,
        distance: Literal["rms", "euclidean"] = "rms",
        **options: Unpack[StrategyOptions],
    ) -> None:
        super().__init__(
            make_rule("tofi", tau=tau, zeta=zeta, b=b, distance=distance),
            model,
            reference,
            **options,
        )


class ReferenceSearch(RuleStrategy):
    """The mix of the updates that has the least loss on the reference set.

    Args:
        steps: How many steps of gradient descent to take on the coefficients.
    """

    def __init__(
        self,
        model: nn.Module,
        reference: Dataset[Any],
        *,
        steps: int = 20,
        **options: Unpack[StrategyOptions],
    ) -> None:
        super().__init__(make_rule("reference-search", steps=steps), model, reference, **options)


class FLTrust(RuleStrategy):
    """Rescales the updates to the server's own, and weighs them by their cosine with it."""

    def __init__(
        self, model: nn.Module, reference: Dataset[Any], **options: Unpack[StrategyOptions]
    ) -> None:
        super().__init__(make_rule("fltrust"), model, reference, **options)


class Flame(RuleStrategy):
    """The mean of the majority's cluster, clipped to the median length, with noise added.

    Args:
        noise: The noise's deviation in each weight, as a share of the median length.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        reference: Dataset[Any] | None = None,
        *,
        noise: float = 0.001,
        **options: Unpack[StrategyOptions],
    ) -> None:
        super().__init__(make_rule("flame", noise=noise), model, reference, **options)


class Zeno(RuleStrategy):
    """The mean of all but the `f` updates that help least on the reference set.

    Args:
        f: How many of a round's updates to expect from attackers.
        rho: The penalty on an update's mean square.
    """

    def __init__(
        self,
        model: nn.Module,
        reference: Dataset[Any],
        *,
        f: int,
        rho: float = 0.0005,
        **options: Unpack[StrategyOptions],
    ) -> None:
        super().__init__(make_rule("zeno", f=f, rho=rho), model, reference, **options)


class ServerOnly(RuleStrategy):
    """A control: the server trains on its reference set, and no client takes part."""

    def __init__(
        self, model: nn.Module, reference: Dataset[Any], **options: Unpack[StrategyOptions]
    ) -> None:
        super().__init__(make_rule("server-only"), model, reference, **options)


class FedAvg(RuleStrategy):
    """The mean of the updates. It defends against nothing that passes the gate.

    Args:
        weighted: Weigh each update by the number of examples that its client claims.
        cap: With `weighted`, no claim counts for more than this many times the median claim.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        reference: Dataset[Any] | None = None,
        *,
        weighted: bool = True,
        cap: float | None = None,
        **options: Unpack[StrategyOptions],
    ) -> None:
        super().__init__(
            make_rule("fedavg", weighted=weighted, cap=cap), model, reference, **options
        )


class FedProx(RuleStrategy):
    """The mean of the updates, with `proximal-mu` sent to the clients, who must apply it.

    Args:
        mu: How strongly clients are told to stay near the model that they were sent.
        weighted: Weigh each update by the number of examples that its client claims.
        cap: With `weighted`, no claim counts for more than this many times the median claim.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        reference: Dataset[Any] | None = None,
        *,
        mu: float = 0.01,
        weighted: bool = True,
        cap: float | None = None,
        **options: Unpack[StrategyOptions],
    ) -> None:
        super().__init__(
            make_rule("fedprox", mu=mu, weighted=weighted, cap=cap), model, reference, **options
        )


class Oracle(RuleStrategy):
    """A control: the mean of the updates of the nodes that `attackers` does not name.

    Args:
        weighted: Weigh each update by the number of examples that its client claims.
        cap: With `weighted`, no claim counts for more than this many times the median claim.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        reference: Dataset[Any] | None = None,
        *,
        weighted: bool = True,
        cap: float | None = None,
        **options: Unpack[StrategyOptions],
    ) -> None:
        super().__init__(
            make_rule("oracle", weighted=weighted, cap=cap), model, reference, **options
        )


class Median(RuleStrategy):
    """The median of each coordinate."""

    def __init__(
        self,
        model: nn.Module | None = None,
        reference: Dataset[Any] | None = None,
        **options: Unpack[StrategyOptions],
    ) -> None:
        super().__init__(make_rule("median"), model, reference, **options)


class TrimmedMean(RuleStrategy):
    """The mean of each coordinate without its `f` highest and `f` lowest values.

    Args:
        f: How many of a round's updates to expect from attackers.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        reference: Dataset[Any] | None = None,
        *,
        f: int,
        **options: Unpack[StrategyOptions],
    ) -> None:
        super().__init__(make_rule("trimmed-mean", f=f), model, reference, **options)


class Krum(RuleStrategy):
    """The one update that is closest to its nearest neighbours.

    Args:
        f: How many of a round's updates to expect from attackers.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        reference: Dataset[Any] | None = None,
        *,
        f: int,
        **options: Unpack[StrategyOptions],
    ) -> None:
        super().__init__(make_rule("krum", f=f), model, reference, **options)


class MultiKrum(RuleStrategy):
    """The mean of all but the `f` updates with the worst Krum scores.

    Args:
        f: How many of a round's updates to expect from attackers.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        reference: Dataset[Any] | None = None,
        *,
        f: int,
        **options: Unpack[StrategyOptions],
    ) -> None:
        super().__init__(make_rule("multi-krum", f=f), model, reference, **options)


class Bulyan(RuleStrategy):
    """Repeated Krum, and then the mean of the values nearest to the median.

    Args:
        f: How many of a round's updates to expect from attackers.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        reference: Dataset[Any] | None = None,
        *,
        f: int,
        **options: Unpack[StrategyOptions],
    ) -> None:
        super().__init__(make_rule("bulyan", f=f), model, reference, **options)


class Faba(RuleStrategy):
    """Drops the update farthest from the mean `f` times, and averages the rest.

    Args:
        f: How many of a round's updates to expect from attackers.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        reference: Dataset[Any] | None = None,
        *,
        f: int,
        **options: Unpack[StrategyOptions],
    ) -> None:
        super().__init__(make_rule("faba", f=f), model, reference, **options)


class GeoMedian(RuleStrategy):
    """The point with the least sum of distances to the updates.

    Args:
        tolerance: The search stops at a step this small, as a share of the median distance.
        max_steps: The most steps of Weiszfeld's iteration.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        reference: Dataset[Any] | None = None,
        *,
        tolerance: float = 1e-6,
        max_steps: int = 1000,
        **options: Unpack[StrategyOptions],
    ) -> None:
        super().__init__(
            make_rule("geomedian", tolerance=tolerance, max_steps=max_steps),
            model,
            reference,
            **options,
        )


class CenteredClipping(RuleStrategy):
    """Moves from the last round's update towards each client's by at most a radius.

    Args:
        radius: The longest pull that one update can have.
        steps: How many times to clip and move.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        reference: Dataset[Any] | None = None,
        *,
        radius: float = 1.0,
        steps: int = 3,
        **options: Unpack[StrategyOptions],
    ) -> None:
        super().__init__(
            make_rule("centered-clipping", radius=radius, steps=steps), model, reference, **options
        )
