"""A frozen body gives an image the same features in every round, so they are worked out once."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fedthorn.core.training.outputs import logits_in

MOST_BYTES = 256 << 20


@dataclass
class CachedForward:
    """Takes the place of `forward` in a model of which only one linear layer, the last, trains."""

    model: nn.Module
    forward: Callable[..., Any]
    head: nn.Module
    _features: dict[tuple[torch.Size, bool, bytes], Tensor] = field(default_factory=dict)
    _usable: bool = True

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        images = arguments[0] if len(arguments) == 1 and not keywords else None
        # On a GPU the body is quick, and reading the pixels back is not.
        plain = isinstance(images, Tensor) and images.is_cpu and not images.requires_grad
        fixed = self._usable and not (self.model.training or torch.compiler.is_compiling())
        if plain and fixed and images is not None and images.dtype == torch.float32:
            rows = [self._features_of(image) for image in images.contiguous()]
            if self._usable:
                return self.head(torch.cat(rows))
        return self.forward(*arguments, **keywords)

    def _features_of(self, image: Tensor) -> Tensor:
        digest = hashlib.sha1(image.numpy().data, usedforsecurity=False).digest()
        key = image.shape, torch.is_autocast_enabled("cpu"), digest  # scores are in full precision
        if key in self._features:
            return self._features[key]
        calls: list[tuple[Tensor, Tensor]] = []
        hook = self.head.register_forward_hook(lambda _, given, out: calls.append((given[0], out)))
        draws = torch.get_rng_state()
        # One by one, or the last bits would depend on the batch in which an image first came.
        with hook, torch.no_grad():
            logits = logits_in(self.forward(image[None]))
        self._usable &= len(calls) == 1 and logits is calls[0][1]
        # Nothing may have changed them in place, and nothing may be random.
        self._usable &= not logits._version and torch.equal(draws, torch.get_rng_state())
        if not self._usable:
            return logits
        features = calls[0][0].clone()
        if len(self._features) * features.nbytes < MOST_BYTES:
            self._features[key] = features
        return features
