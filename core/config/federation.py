"""The scenario's `[federation]`: who takes part, and how long a round waits for them."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from pydantic import NonNegativeFloat as Amount
from pydantic import PositiveFloat as Positive
from pydantic import PositiveInt as AtLeastOne

from fedthorn.core.config import limits
from fedthorn.core.config.settings import Problems, Settings

Speed = Annotated[float, Field(ge=0.01, le=1000)]


class FederationSettings(Settings):
    clients: Annotated[int, Field(ge=1, le=limits.MAX_CLIENTS)] = 100
    """How many clients there are."""
    per_round: AtLeastOne = Field(default_factory=lambda given: min(10, given.get("clients", 1)))
    """How many clients are sampled for a round: 10, or all if there are fewer."""
    quorum: AtLeastOne = Field(default_factory=lambda given: (given.get("per_round", 1) + 1) // 2)
    """The fewest replies that end a round, if deployed or under `late = "use"`: half of them."""
    deadline: Positive = 600.0
    """Seconds that a deployed round waits for replies."""
    join_timeout: Amount = 600.0
    """Seconds that a deployment waits for every party before its first round."""
    join_grace: Amount = 30.0
    """With its quorum there, it starts once no further party has joined for so many seconds."""
    patience: Amount = 1800.0
    """Seconds that a deployment stays below quorum before it stops."""
    linger: Amount = 60.0
    """Seconds that a finished deployment waits for offline sites to fetch the model."""
    verdicts: Literal["end", "live", "never"] = "end"
    """When a site hears why the rule refused its updates. Live verdicts would guide an attacker."""
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of its data that each client keeps back to evaluate the model on."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """In simulation, the chance that a sampled client does not answer."""
    late: Literal["drop", "use"] = "drop"
    """With `use`, a round closes soon after its quorum, and late updates join later ones."""
    speeds: Annotated[list[Speed], Field(min_length=1, max_length=limits.MAX_CLIENTS)] | None = None
    """In simulation, each client's speed, such as `[1, 1, 0.2]`. A shorter list is repeated."""
    bits: Literal[32, 16, 8, 4] = 32
    """Bits per parameter on the wire, in both directions."""
    assistants: AtLeastOne = Field(
        default_factory=lambda given: min(20, max(1, given.get("clients", 1) // 5))
    )
    """How many assistants FedTA has: one for every five clients, and 20 at most."""
    assistants_per_round: AtLeastOne = Field(
        default_factory=lambda given: min(5, given.get("assistants", 1), given.get("per_round", 1))
    )
    """How many assistants share a round's `per_round` devices: 5, or all if there are fewer."""
    assignment: Literal["random", "similar"] = "random"
    """How devices get their assistant. `similar` groups them by their updates, in simulation."""

    @property
    def sample_size(self) -> int:
        """Where `per_round` is all the clients, it also covers those that are added later."""
        return limits.MAX_CLIENTS if self.per_round == self.clients else self.per_round

    @model_validator(mode="after")
    def _counts_fit(self) -> Self:
        if self.per_round > self.clients:
            raise Problems(
                ("per_round", f"is {self.per_round}, but clients is only {self.clients}")
            )
        return self
