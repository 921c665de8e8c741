"""One call of `fedthorn.api`, given as Python, in a program that has imported torch already."""

import sys
import time

import torch  # noqa: F401
from harness import tell

started = time.perf_counter()
exec(f"from fedthorn.api import *\n{sys.argv[1]}")
tell(work=time.perf_counter() - started)
