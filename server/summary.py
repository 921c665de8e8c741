"""What a finished run comes to."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from importlib.metadata import version

import torch
from torch import Tensor

from fedthorn.core.messages import NO_EXAMPLES
from fedthorn.server.run_folder import Record
from fedthorn.strategies.gate import NO_REPLY

PACKAGES = ["fedthorn", "flwr", "ray", "torch", "torchvision", "numpy"]
ABSENT = {NO_REPLY, f"failed: {NO_EXAMPLES}"}


def model_sha256(state: Mapping[str, Tensor]) -> str:
    """Over the names, types, shapes and values, and so free of any file format."""
    digest = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def mostly_refused(rounds: Iterable[Iterable[Record]]) -> list[int]:
    """The clients that were refused in most of the rounds in which they sent something."""
    balance: Counter[int] = Counter()
    for clients in rounds:
        for client in clients:
            if client["reason"] not in ABSENT:
                balance[client["id"]] += 1 if client["reason"] else -1
    return sorted(client for client, excess in balance.items() if excess > 0)


def tier_totals(records: Iterable[Record]) -> Record:
    """For two tiers: the bytes on each hop, and the assistants that were mostly refused."""
    tiers = [record["tiers"] for record in records]
    hops = {
        hop: {way: sum(one[hop][way] for one in tiers) for way in ("bytes_up", "bytes_down")}
        for hop in ("server", "devices")
    }
    return hops | {"flagged_assistants": mostly_refused(one["assistants"] for one in tiers)}


def package_versions() -> dict[str, str]:
    return {package: version(package) for package in PACKAGES}
