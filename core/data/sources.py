"""Where the inputs of examples are kept."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.core.data.digests import Digests, of_item, of_rows
from fedthorn.core.data.inputs import Inputs, collated, mapped

Rows = NDArray[np.int64]
CPU = torch.device("cpu")
RESIDENT_SHARE = 0.25
"""An array that would take more of a GPU's free memory goes there batch by batch."""


class Source(ABC):
    as_given: ClassVar[bool] = False
    """Whether its inputs go to the model without any scaling."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Rows, device: torch.device) -> Inputs: ...

    def rows_within(self, values: int) -> int:
        """How many rows may be taken as one tensor of that size, and be cut into batches."""
        return 0

    def digests(self, rows: Rows) -> Digests:
        """The same for rows that hold the same."""
        parts = np.array_split(rows, -(-len(rows) // max(64, self.rows_within(1 << 22))))
        return np.concatenate([of_rows(self.take(part, CPU).numpy()) for part in parts])


class ArraySource(Source):
    """One array for all inputs, which Ray's workers share without copying it."""

    def __init__(self, values: NDArray[Any], batch_dtype: torch.dtype | None = None) -> None:
        """`batch_dtype` widens each batch, so that the whole can stay in a narrow type."""
        self.values, self.batch_dtype = values, batch_dtype
        self._resident: dict[torch.device, Tensor | None] = {}

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Rows, device: torch.device) -> Tensor:
        if device != CPU and device not in self._resident:
            fits = self.values.nbytes < RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]
            self._resident[device] = torch.tensor(self.values, device=device) if fits else None
        if (resident := self._resident.get(device)) is None:
            return torch.from_numpy(self.values[rows]).to(device, self.batch_dtype)
        return resident[torch.tensor(rows).to(device, non_blocking=True)].to(self.batch_dtype)

    def rows_within(self, values: int) -> int:
        return values // max(1, math.prod(self.values.shape[1:]))

    def __reduce__(self) -> tuple[Any, ...]:
        return ArraySource, (self.values, self.batch_dtype)


class ItemSource(Source):
    """It makes each batch anew from single items, which may differ in length."""

    as_given = True

    @abstractmethod
    def item(self, row: int) -> Any: ...

    def collate(self, items: list[Any]) -> Inputs:
        return collated(items)

    def take(self, rows: Rows, device: torch.device) -> Inputs:
        inputs = self.collate([self.item(row) for row in rows.tolist()])
        return mapped(lambda tensor: tensor.to(device), inputs)

    def digest(self, row: int) -> int:
        return of_item(self.item(row))

    def digests(self, rows: Rows) -> Digests:
        return np.fromiter(map(self.digest, rows.tolist()), np.uint64)


@dataclass(frozen=True)
class TextSource(ItemSource):
    """Texts as they are, or prompts with their answers. The tokenizer belongs to the model."""

    texts: Sequence[str | tuple[str, str]]

    def __len__(self) -> int:
        return len(self.texts)

    def item(self, row: int) -> str | tuple[str, str]:
        return self.texts[row]


class JoinedSource(Source):
    """Several sources, one after another."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts, self.starts = parts, np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def owner(self, rows: Any) -> Any:
        return np.searchsorted(self.starts, rows, side="right") - 1

    def take(self, rows: Rows, device: torch.device) -> Inputs:
        owners = self.owner(rows)
        taken = [
            self.parts[n].take(rows[owners == n] - self.starts[n], device)
            for n in np.unique(owners)
        ]
        return torch.cat(taken)[np.argsort(np.argsort(owners, kind="stable"))]


class JoinedItems(ItemSource, JoinedSource):
    def item(self, row: int) -> Any:
        owner = self.owner(row)
        return self.parts[owner].item(int(row - self.starts[owner]))

    def digest(self, row: int) -> int:
        owner = self.owner(row)
        return int(self.parts[owner].digest(int(row - self.starts[owner])))

    def collate(self, items: list[Any]) -> Inputs:
        return self.parts[0].collate(items)


def joined(sources: Sequence[Source]) -> Source:
    """One source for all their rows, and one array where they are alike."""
    arrays = [one for one in sources if isinstance(one, ArraySource)]
    if len(arrays) == len(sources) and len({one.batch_dtype for one in arrays}) == 1:
        return ArraySource(np.concatenate([one.values for one in arrays]), arrays[0].batch_dtype)
    of_items = isinstance(sources[0], ItemSource) and len(set(map(type, sources))) == 1
    return (JoinedItems if of_items else JoinedSource)(sources)
