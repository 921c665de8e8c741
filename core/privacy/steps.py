"""What is counted of DP-SGD. It stands apart from the accountant, which is slow to import."""

from pydantic import Field, PositiveFloat, PositiveInt

from fedthorn.core.config.settings import Settings


class Steps(Settings):
    """Some steps of DP-SGD."""

    noise: PositiveFloat
    """The noise's deviation, as a multiple of the clipping norm."""
    rate: float = Field(gt=0, le=1)
    """The chance of each unit, an example or a group, to be in a batch."""
    count: PositiveInt


def extended(history: list[Steps], more: Steps) -> list[Steps]:
    if history and (last := history[-1]).noise == more.noise and last.rate == more.rate:
        return [*history[:-1], more.model_copy(update={"count": last.count + more.count})]
    return [*history, more]
