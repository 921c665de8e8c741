"""Weights as they go on the wire: named tensors, or packed to 16, 8 or 4 bits.

Packed, the parameter vector is cut into blocks. Each block has one bfloat16 scale and a signed
integer code per value. What goes down is the weights; what comes up is the difference from them,
which is far smaller and so loses far less. Buffers are few and are never packed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import pad

from fedthorn.core.training.randomness import torch_generator
from fedthorn.core.training.weights import Layout, Slot, Weights

BLOCK = 64
CODES, SCALES = "packed.codes", "packed.scales"
NEVER_NEGATIVE = ("running_var", "num_batches_tracked")
_CODE_TYPES = {16: torch.int16, 8: torch.int8, 4: torch.uint8}

Arrays = Mapping[str, ArrayLike]


@dataclass(frozen=True)
class Codec:
    layout: Layout
    bits: int = 32
    constants: Mapping[str, Tensor] = field(default_factory=dict)
    """Buffers that training does not change. They never travel, so no sender can set them."""

    @cached_property
    def buffers(self) -> dict[str, Slot]:
        """The buffers that do travel."""
        return {n: slot for n, slot in self.layout.buffers.items() if n not in self.constants}

    @cached_property
    def buffer_size(self) -> int:
        return sum(slot.size for slot in self.buffers.values())

    def buffer_vector(self, buffers: Mapping[str, Tensor]) -> Tensor:
        """Those that travel, as one vector of float64."""
        parts = [buffers[name].double().ravel() for name in self.buffers]
        return torch.cat([torch.zeros(0, dtype=torch.float64), *parts])

    def with_buffers_moved(self, weights: Weights, changes: Tensor) -> dict[str, Tensor]:
        """The buffers that travel, each still a value that its type and its use allow."""
        vector, moved = self.buffer_vector(weights.buffers) + changes, {}
        parts = vector.split([slot.size for slot in self.buffers.values()] or [0])
        for (name, slot), part in zip(self.buffers.items(), parts, strict=False):
            part = part if slot.dtype.is_floating_point else part.round()
            moved[name] = (part.relu() if name.endswith(NEVER_NEGATIVE) else part).view(slot.shape)
        return moved

    @property
    def packed(self) -> bool:
        return self.bits < 32

    @cached_property
    def slots(self) -> dict[str, Slot]:
        """Exactly what a message holds."""
        if not self.packed:
            return {**self.layout.parameters, **self.buffers}
        blocks = -(-self.layout.size // BLOCK)
        width = BLOCK // 2 if self.bits == 4 else BLOCK
        return {
            CODES: Slot((blocks, width), _CODE_TYPES[self.bits]),
            SCALES: Slot((blocks, 1), torch.int16),  # the bits of a bfloat16
            **self.buffers,
        }

    def encode(self, weights: Weights, seed: int | None = None) -> dict[str, Tensor]:
        """Encodes the server's weights. With a seed it rounds at random, else to the nearest."""
        if not self.packed:
            return {
                n: t for n, t in self.layout.tensors(weights).items() if n not in self.constants
            }
        return self._pack(weights.vector, seed) | {n: weights.buffers[n] for n in self.buffers}

    def decode(self, arrays: Arrays, out: Tensor | None = None) -> Weights:
        """Writes the parameters once, into `out` if that is given."""
        vector = torch.empty(self.layout.size, dtype=self.layout.dtype) if out is None else out
        if self.packed:
            vector.copy_(self._unpack(_tensor(arrays[CODES]), _tensor(arrays[SCALES])))
        else:
            parts = [np.asarray(arrays[name]).ravel() for name in self.layout.parameters]
            np.concatenate(parts, out=vector.numpy())
        return Weights(vector, {**self.constants, **{n: _tensor(arrays[n]) for n in self.buffers}})

    def encode_reply(self, trained: Weights, received: Weights, seed: int = 0) -> dict[str, Tensor]:
        """Encodes a client's weights, or if packed their difference from those it received."""
        return self.encode(trained.moved(-received.vector) if self.packed else trained, seed)

    def decode_update(self, arrays: Arrays, sent: Weights, out: Tensor | None = None) -> Weights:
        """What a reply would change in the parameters, and the buffers that it holds."""
        reply = self.decode(arrays, out)
        if not self.packed:
            reply.vector.sub_(sent.vector)
        return reply

    def _pack(self, vector: Tensor, seed: int | None) -> dict[str, Tensor]:
        top = self._top_code
        blocks = pad(vector.float().cpu(), (0, -len(vector) % BLOCK)).view(-1, BLOCK)
        # The margin covers bfloat16's rounding, so the largest value is never cut off.
        scales = (blocks.abs().amax(1, keepdim=True) * (1.01 / top)).bfloat16()
        # Rounding at random is right on average, so small changes survive many rounds.
        dither = 0.5 if seed is None else torch.rand(blocks.shape, generator=torch_generator(seed))
        codes = (blocks / scales).nan_to_num_(0).add_(dither).floor_().clamp_(-top, top)
        if self.bits == 4:
            low, high = (codes + top).chunk(2, dim=1)
            codes = low + 16 * high
        return {CODES: codes.to(_CODE_TYPES[self.bits]), SCALES: scales.view(torch.int16)}

    def _unpack(self, codes: Tensor, scales: Tensor) -> Tensor:
        scales = scales.view(torch.bfloat16).float()
        if self.bits == 4:
            codes = torch.cat([codes & 15, codes >> 4], dim=1).float() - self._top_code
        if not (scales.isfinite() & (scales >= 0)).all():
            raise ValueError("a scale is negative or not finite")
        if codes.float().abs().max() > self._top_code:
            raise ValueError(f"a code is beyond {self._top_code}")
        return (codes * scales).view(-1)[: self.layout.size]

    @property
    def _top_code(self) -> int:
        return (1 << self.bits - 1) - 1


def _tensor(values: ArrayLike) -> Tensor:
    return torch.from_numpy(np.asarray(values).copy())
