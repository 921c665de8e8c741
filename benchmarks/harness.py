"""What the benchmarks share. Every contender runs in a process of its own, by turns."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from fedthorn.core.offline import QUIET_ENVIRONMENT

HERE = Path(__file__).parent
FEDTHORN = Path(sys.executable).with_name("fedthorn")
TIMEOUT_SECONDS = 900
Figures = dict[str, float]


def arguments(description: str | None, repeats: int = 3) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data", type=Path, default=Path("data"), help="where the data is, or goes"
    )
    parser.add_argument("--repeats", type=int, default=repeats)
    return parser.parse_args()


def mnist_pairs(folder: Path) -> list[str]:
    """Fetches MNIST if it is not there, and gives the keys that train on it."""
    from fedthorn.core.data.named import load_named

    load_named("mnist", folder)
    return [
        "data.name=mnist",
        f"data.dir={folder}",
        "data.partition=contiguous",
        "evaluate_every=9999",
    ]


def measure(contenders: Mapping[str, Sequence[object]], repeats: int) -> dict[str, list[Figures]]:
    """Each contender is a script in contenders/ and its arguments. It ends by calling `tell`."""
    found: dict[str, list[Figures]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, (script, *rest) in contenders.items():
            found[name].append(launch(contender(script, *rest)))
    return found


def contender(script: object, *rest: object) -> list[object]:
    return [sys.executable, HERE / "contenders" / str(script), *rest]


def timed(call: Callable[[], object]) -> Figures:
    """Seconds, and the megabytes by which the process's peak memory rose."""
    reset_peak()
    before, started = status("VmRSS"), time.perf_counter()
    call()
    return {
        "seconds": time.perf_counter() - started,
        "megabytes": (status("VmHWM") - before) / 1024,
    }


def status(field: str, pid: object = "self") -> int:
    """A figure of a process. Sizes are in KiB."""
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0])


def reset_peak(pid: object = "self") -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def family_megabytes(pid: object = "self") -> float:
    """Resident in a process and in all that descend from it, with shared pages counted once."""
    process = Path(f"/proc/{pid}")
    try:
        own = int((process / "smaps_rollup").read_text().partition("Pss:")[2].split()[0]) / 1024
        children = " ".join(file.read_text() for file in process.glob("task/*/children"))
    except (OSError, IndexError):  # it has just ended
        return 0
    return own + sum(map(family_megabytes, children.split()))


def tell(**figures: float) -> None:
    Path(os.environ["BENCHMARK_RESULT"]).write_text(json.dumps(figures))


def since_launch() -> float:
    return time.time() - float(os.environ["BENCHMARK_LAUNCH"])


def tell_rounds(ends: Sequence[float], **more: float) -> None:
    """From the times since launch at which rounds ended. The first half is warm-up."""
    steady = ends[len(ends) // 2 :]
    tell(first=ends[0], round=(steady[-1] - steady[0]) / (len(steady) - 1), **more)


def ratio(title: str, above: list[Figures], below: list[Figures], key: str) -> None:
    """The median of the ratios of runs that were made side by side."""
    ratios = [a[key] / b[key] for a, b in zip(above, below, strict=True)]
    spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
    times = " / ".join(f"{median(side, key):.3g}" for side in (above, below))
    print(f"{title:<58}{statistics.median(ratios):7.2f}  {spread:<17} {times}", flush=True)


def median(runs: list[Figures], key: str) -> float:
    return statistics.median(run[key] for run in runs)


def launch(words: Sequence[object], status: int = 0) -> Figures:
    """What the command tells, and as `whole` the seconds from its launch to its exit."""
    command = [*map(str, words)]
    with tempfile.TemporaryDirectory() as home:
        # The peers' Ray, too, stays on this machine.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        result = Path(home, "result.json")
        environment = (
            os.environ
            | QUIET_ENVIRONMENT
            | {
                "HOME": home,
                "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
                "RAY_ADDRESS": "local",
                "PYTHONPATH": str(HERE.resolve()),
                "MPLCONFIGDIR": str(HERE.parent / "build" / "matplotlib"),
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
                "BENCHMARK_RESULT": str(result),
                "BENCHMARK_LAUNCH": str(time.time()),
            }
        )
        started = time.perf_counter()
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )
        whole = time.perf_counter() - started
        if done.returncode != status:
            sys.exit(f"{done.stdout}{done.stderr}\n{' '.join(command)} failed")
        return {"whole": whole} | (json.loads(result.read_text()) if result.exists() else {})
