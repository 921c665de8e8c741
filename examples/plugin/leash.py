"""A training method of your own. In this folder:

fedthorn simulate --set train.method=leash:Leash --set train.method.slack=1.5
"""

import torch

from fedthorn.strategies import Aggregated, Layout, LocalTraining, Method, Reply, Trained, Weights

Tensors = dict[str, torch.Tensor]


class Leash(Method):
    """Clients shorten their updates to the usual length, and send the rest in later rounds."""

    slack: float = 1.0
    """How many times as long as the last round's median an update may be."""

    def extras_like(self, layout: Layout) -> Tensors:
        return {"length": torch.zeros(())}

    # The server's half.

    def broadcast(self, state: Tensors) -> Tensors:
        return {"limit": self.slack * state["usual"]} if state else {}

    def after_round(self, result: Aggregated, state: Tensors) -> tuple[Weights, Tensors]:
        # No rule has judged these numbers, so take their median and not their mean.
        lengths = [extras["length"] for extras in result.extras]
        return result.weights, {"usual": torch.stack(lengths).median()} if lengths else state

    # The client's half.

    def init_client(self, layout: Layout) -> Tensors:
        return {"rest": torch.zeros(layout.size)}

    def after_training(
        self, local: LocalTraining, trained: Trained, received: Tensors, state: Tensors
    ) -> Reply:
        update = trained.weights.vector - local.start.vector
        owed = update + state["rest"]
        sent = owed
        if "limit" in received and owed.norm() > received["limit"]:
            sent = owed * (received["limit"] / owed.norm())
        return Reply(
            Weights(local.start.vector + sent, trained.weights.buffers),
            extras={"length": update.norm().float()},
            state={"rest": owed - sent},
        )
