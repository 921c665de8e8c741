"""What a finished run comes to."""

from collections.abc import Sequence
from importlib.metadata import version

import safetensors.torch

from fedthorn.core.checksums import tensors_sha256
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.files import replace_file
from fedthorn.core.training.finetuning import save_adapter
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.weight_files import tensors_in
from fedthorn.core.training.weights import Weights
from fedthorn.server.records import Record, findings_in, flagged_in
from fedthorn.server.run_folder import RunFolder

PACKAGES = ["fedthorn", "flwr", "ray", "torch", "torchvision", "numpy"]


def save_model(folder: RunFolder, name: str, learner: Learner, weights: Weights) -> Record:
    learner.write(weights)
    state = tensors_in(learner.model.state_dict())
    replace_file(folder.model_file(name), safetensors.torch.save(state))
    save_adapter(learner.model, folder.adapter_folder(name))
    size = sum(parameter.numel() for parameter in learner.model.parameters())
    return {"model_sha256": tensors_sha256(state), "parameters": size}


def totals(scenario: Scenario, records: Sequence[Record], *, simulated: bool) -> Record:
    """The part of a summary that comes from all the rounds."""
    summary = findings_in([record["clients"] for record in records])
    if len(records) < scenario.rounds:
        summary["stopped_early"] = True
    if scenario.two_tiers:
        summary["tiers"] = _tier_totals([record["tiers"] for record in records])
    if simulated or scenario.attack.name != "none":
        summary["attackers"] = scenario.all_attackers() if scenario.federates else []
    for total in ("seconds", "bytes_up", "bytes_down"):
        summary[total] = sum(record[total] for record in records)
    return summary | {"versions": {package: version(package) for package in PACKAGES}}


def _tier_totals(tiers: Sequence[Record]) -> Record:
    """The bytes on each hop, and the assistants that were flagged."""
    hops = {
        hop: {way: sum(one[hop][way] for one in tiers) for way in ("bytes_up", "bytes_down")}
        for hop in ("server", "devices")
    }
    return hops | {"flagged_assistants": flagged_in(one["assistants"] for one in tiers)}
