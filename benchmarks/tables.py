"""Reading a table as a scenario's data: beside pyarrow alone, and as rows and columns grow."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from harness import arguments, measure, ratio

SHAPES = {
    "long": (1_000_000, 20),
    "short": (100_000, 20),
    "wide": (200, 20_000),
    "narrow": (200, 2_000),
}
OTHER_FORMATS = {
    ".xlsx": partial(pd.DataFrame.to_excel, index=False),
    ".jsonl": partial(pd.DataFrame.to_json, orient="records", lines=True, date_format="iso"),
    ".csv.gz": partial(
        pd.DataFrame.to_csv, index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M"
    ),
}

options = arguments(__doc__)
with tempfile.TemporaryDirectory() as folder:
    generator, contenders = np.random.default_rng(0), {}
    for name, (rows, width) in SHAPES.items():
        columns = {f"x{n}": generator.normal(size=rows).round(4) for n in range(width)}
        columns |= {key: generator.choice(["a", "b", "c"], rows) for key in ("ward", "label")}
        pyarrow.csv.write_csv(pa.table(columns), file := Path(folder, f"{name}.csv"))
        contenders[name] = ["table.py", file]
    for name, rows in [("long", 100_000), ("short", 10_000)]:
        frame = pd.DataFrame(generator.normal(5000, 900, (rows, 4)).round(2)).add_prefix("x")
        frame["visit"] = pd.to_datetime(generator.integers(1e9, 1.7e9, rows), unit="s")
        frame["label"] = generator.choice(["a", "b"], rows)
        for suffix, save in OTHER_FORMATS.items():
            save(frame, file := Path(folder, name + suffix))
            contenders[name + suffix] = ["table.py", file]
    runs = measure(contenders | {"pyarrow": [*contenders["long"], "--plain"]}, options.repeats)
ratio("1,000,000 rows of 22 columns: FedThorn / pyarrow", runs["long"], runs["pyarrow"], "seconds")
ratio("1,000,000 rows / 100,000", runs["long"], runs["short"], "seconds")
ratio("The same, peak MB", runs["long"], runs["short"], "megabytes")
ratio("20,000 columns / 2,000", runs["wide"], runs["narrow"], "seconds")
for suffix in OTHER_FORMATS:
    ratio(
        f"{suffix}: 100,000 rows / 10,000", runs["long" + suffix], runs["short" + suffix], "seconds"
    )
