"""Runs a command, and tells the peak memory of its largest process."""

import resource
import subprocess
import sys
import time

from harness import tell

started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
seconds, used = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
tell(seconds=seconds, megabytes=used.ru_maxrss / 1024)
