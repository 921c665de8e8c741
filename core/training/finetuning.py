"""Training only a part of a model, and keeping the rest as it is."""

import warnings
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from fedthorn.core.config.sections import ModelSettings
from fedthorn.core.errors import InputError
from fedthorn.core.files import WriteError
from fedthorn.core.hubs.base import Network
from fedthorn.core.training.feature_cache import CachedForward

KEPT_IN_EVAL = "_fedthorn_kept_in_eval"
"""Marks a model whose body is fixed, and so has no use for dropout."""
ADAPTED_PREFIX = "base_model.model."
"""What peft puts before the names of a model's tensors."""


def fine_tuned(network: Network, settings: ModelSettings) -> nn.Module:
    model = network.module
    if settings.lora:
        model = _with_lora(network, settings.lora)
    elif settings.train == "head":
        _freeze_body(network)
    if network.adapt_inputs:
        network.adapt_inputs(model)
    return model


def fixed_modules(model: nn.Module) -> list[nn.Module]:
    """The parts that must stay in evaluation mode: chiefly the norms among frozen layers."""
    if getattr(model, KEPT_IN_EVAL, False):
        return [model]
    if _is_frozen(model):
        return [part for part in model.modules() if isinstance(part, _NormBase)]
    return [part for child in model.children() for part in fixed_modules(child)]


def save_adapter(model: Any, folder: Path) -> None:
    """Writes a model's LoRA adapter and head as peft loads them, if it has one."""
    if hasattr(model, "peft_config"):
        try:
            model.save_pretrained(folder, save_embedding_layers=False)
        except (OSError, SafetensorError) as error:
            raise WriteError(None, str(error), str(folder)) from None


def _is_frozen(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


def _freeze_body(network: Network) -> None:
    model = network.module
    if not (heads := [model.get_submodule(name) for name in network.head]):
        raise InputError('model.train = "head" finds no linear or convolutional layer to train')
    model.requires_grad_(False)
    for head in heads:
        head.requires_grad_(True)
    setattr(model, KEPT_IN_EVAL, True)
    trained = [
        part
        for part in model.modules()
        if any(parameter.requires_grad for parameter in part.parameters(recurse=False))
    ]
    if len(trained) == 1 and isinstance(trained[0], nn.Linear) and trained[0] is not model:
        model.forward = CachedForward(model, model.forward, trained[0])


def _with_lora(network: Network, rank: int) -> nn.Module:
    import peft

    model: Any = network.module
    options = {"modules_to_save": list(network.head)} | network.lora
    family = getattr(getattr(model, "config", None), "model_type", None)
    if family not in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING:
        options["target_modules"] = [
            name
            for name, part in model.named_modules()
            if type(part) in (nn.Linear, nn.Conv2d)
            and getattr(part, "groups", 1) == 1
            and not any(f"{name}.".startswith(f"{head}.") for head in network.head)
        ]
        if not options["target_modules"]:
            raise InputError("model.lora finds no linear or convolutional layer below the head")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft mends that itself
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, **options)
        adapted: nn.Module = peft.get_peft_model(model, config)
    return adapted
