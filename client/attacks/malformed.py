"""An attack on the protocol, not on the rule."""

import math

import torch

from fedthorn.client.attacks.base import Attack, Scene, Silence


class Malformed(Attack):
    """By turns: NaN, a wrong shape, a missing key, an absurd count, silence."""

    trains = False

    def garble(
        self, tensors: dict[str, torch.Tensor], count: float, scene: Scene
    ) -> tuple[dict[str, torch.Tensor], float]:
        (name, first), *others = tensors.items()
        match (scene.server_round + scene.client) % 5:
            case 0:
                dtype = first.dtype if first.is_floating_point() else torch.float32
                return tensors | {name: torch.full_like(first, math.nan, dtype=dtype)}, count
            case 1:
                return tensors | {name: first.unsqueeze(0)}, count
            case 2:
                return dict(others), count
            case 3:
                return tensors, -19.9999
            case _:
                raise Silence
