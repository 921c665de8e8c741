"""The benchmark's inputs, to which nothing was tuned. All but the texts are made up."""

import runpy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

TEXTS = Path(__file__).parents[2] / "examples" / "text" / "make_data.py"


@dataclass(frozen=True)
class Size:
    rows: int
    columns: int
    images: int
    texts: int
    rounds: int


SIZES = {
    "small": Size(rows=1_000, columns=10, images=400, texts=120, rounds=10),
    "large": Size(rows=200_000, columns=40, images=20_000, texts=1_800, rounds=10),
}


@dataclass(frozen=True)
class Inputs:
    folder: Path
    size: Size

    @cached_property
    def table(self) -> Path:
        """Numbers and a category, and a label for each task."""
        generator, count = np.random.default_rng(0), self.size.rows
        values = generator.standard_normal((self.size.columns, count)).round(3)
        risk = values[0] - values[1] / 2
        columns = {f"x{number}": one for number, one in enumerate(values)} | {
            "ward": generator.choice(["north", "south", "east"], count),
            "ill": np.where(risk > generator.logistic(size=count), "yes", "no"),
            "cost": (100 * risk + generator.normal(500, 30, count)).astype(int),
            "visits": generator.poisson(np.exp(risk / 2)),
            "days": 1 + generator.exponential(300 * np.exp(-risk)).astype(int),
            "event": generator.integers(2, size=count),
            "fever": (values[2] > 0).astype(int),
            "cough": (values[3] > 0).astype(int),
        }
        pyarrow.csv.write_csv(pa.table(columns), file := self.folder / "table.csv")
        return file

    @cached_property
    def pictures(self) -> Path:
        pixels, masks = self._bars()
        np.savez(file := self.folder / "pictures.npz", x=pixels, y=masks[:, :, 0].argmax(1) // 4)
        return file

    @cached_property
    def masks(self) -> Path:
        pixels, masks = (part[::10] if len(part) > 1000 else part for part in self._bars())
        np.savez(file := self.folder / "masks.npz", x=pixels, y=masks.astype(np.uint8))
        return file

    @cached_property
    def texts(self) -> Path:
        """Descriptions of Debian's packages, in six sections."""
        runpy.run_path(str(TEXTS))["main"](file := self.folder / "texts.csv", self.size.texts // 6)
        return file

    def _bars(self) -> tuple[np.ndarray, np.ndarray]:
        """Noise with one bright bar, and where that is."""
        generator, count = np.random.default_rng(0), self.size.images
        tops = generator.integers(24, size=(count, 1, 1))
        masks = np.broadcast_to(abs(np.arange(28)[:, None] - tops - 2) <= 2, (count, 28, 28))
        return (generator.integers(128, size=masks.shape) + 127 * masks).astype(np.uint8), masks
