"""What a finished run comes to."""

from collections.abc import Iterable
from importlib.metadata import version

from fedthorn.server.records import Record, flagged_in

PACKAGES = ["fedthorn", "flwr", "ray", "torch", "torchvision", "numpy"]


def tier_totals(records: Iterable[Record]) -> Record:
    """For two tiers: the bytes on each hop, and the assistants that were flagged."""
    tiers = [record["tiers"] for record in records]
    hops = {
        hop: {way: sum(one[hop][way] for one in tiers) for way in ("bytes_up", "bytes_down")}
        for hop in ("server", "devices")
    }
    return hops | {"flagged_assistants": flagged_in(one["assistants"] for one in tiers)}


def package_versions() -> dict[str, str]:
    return {package: version(package) for package in PACKAGES}
