"""Reading a CSV file as a scenario's data: beside pyarrow alone, and as rows and columns grow."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from harness import arguments, measure, ratio

SHAPES = {
    "long": (1_000_000, 20),
    "short": (100_000, 20),
    "wide": (200, 20_000),
    "narrow": (200, 2_000),
}

options = arguments(__doc__)
with tempfile.TemporaryDirectory() as folder:
    generator, contenders = np.random.default_rng(0), {}
    for name, (rows, width) in SHAPES.items():
        columns = {f"x{n}": generator.normal(size=rows).round(4) for n in range(width)}
        columns |= {key: generator.choice(["a", "b", "c"], rows) for key in ("ward", "label")}
        pyarrow.csv.write_csv(pa.table(columns), file := Path(folder, f"{name}.csv"))
        contenders[name] = ["table.py", file]
    runs = measure(contenders | {"pyarrow": [*contenders["long"], "--plain"]}, options.repeats)
ratio("1,000,000 rows of 22 columns: FedThorn / pyarrow", runs["long"], runs["pyarrow"], "seconds")
ratio("1,000,000 rows / 100,000", runs["long"], runs["short"], "seconds")
ratio("The same, peak MB", runs["long"], runs["short"], "megabytes")
ratio("20,000 columns / 2,000", runs["wide"], runs["narrow"], "seconds")
