"""The most that FedThorn accepts of each kind of input. docs/limits.md lists the same."""

from typing import Annotated

from pydantic import Field

MAX_SETTINGS_BYTES = 4 << 20
"""The size of a scenario file or a `kit.json`."""
MAX_NESTING = 32
"""The depth of tables and lists in a scenario, and the number of parts in a dotted key."""
MAX_DIGITS = 100

MAX_CLIENTS = 1_000_000
MAX_ALONE = 200
"""The clients of the control `alone`, which holds a model for each."""
MAX_ROUNDS = 10_000_000
MAX_STEPS = 10_000_000
MAX_EPOCHS = 100_000
MAX_BATCH_SIZE = 1_000_000_000
MAX_THREADS = 1_024
MAX_WORKERS = 10_000
MAX_RATE = 1_000_000
MAX_MAGNITUDE = 1e38
"""The largest whole number in a scenario, which is about the largest float32."""
MAX_RUNS = 10_000

MAX_CLASSES = 10_000
MAX_ARRAY_BYTES = 16 << 30
MAX_ARRAY_EXAMPLES = 20_000_000
MAX_TABLE_ROWS = 200_000_000
MAX_TABLE_CELLS = 2_000_000_000
MAX_SHEET_CELLS = 100_000_000
"""It is Calamine's own limit for an .ods file."""
MAX_UNPACKED_BYTES = 1 << 30
"""What a workbook or a gzipped table may unpack to."""
MAX_PIXELS = 178_000_000
"""The pixels of one image. It is just under Pillow's own limit."""

Steps = Annotated[int, Field(ge=1, le=MAX_STEPS)]
StepsOrZero = Annotated[int, Field(ge=0, le=MAX_STEPS)]
Rate = Annotated[float, Field(gt=0, le=MAX_RATE)]
RateOrZero = Annotated[float, Field(ge=0, le=MAX_RATE)]
