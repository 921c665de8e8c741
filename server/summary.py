"""What a finished run comes to."""

import hashlib
from collections.abc import Iterable, Mapping
from importlib.metadata import version

import torch
from torch import Tensor

from fedthorn.server.run_folder import Record, flagged_in

PACKAGES = ["fedthorn", "flwr", "ray", "torch", "torchvision", "numpy"]


def model_sha256(state: Mapping[str, Tensor]) -> str:
    """Over the names, types, shapes and values, and so free of any file format."""
    digest = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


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
