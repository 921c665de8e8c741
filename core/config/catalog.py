"""The names that a scenario can use, and the code behind each.

A built-in is one line here. Users' own code takes the same route, as `module:name`,
`file.py:name` or an entry point. Nothing is imported until its name is asked for.
"""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from fedthorn.core.config.objects import cached_for_call, find_object, is_object
from fedthorn.core.errors import InputError, suggest
from fedthorn.core.files import LOCAL_COPIES

_FIRST_IN_CHAIN = re.compile(r"([\w-]+|[^:]*:[\w.]+)\+")


@dataclass(frozen=True)
class Catalog:
    kind: str
    entry_point_group: str
    package: str
    built_in: Mapping[str, str]
    chain: str | None = None
    """The function that makes one entry of a name such as `nnm+median`."""

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.built_in, *self._installed()]))

    def locate(self, name: str) -> str:
        """Where the code for `name` is, without importing it."""
        if name in self.built_in:
            return f"{self.package}.{self.built_in[name]}"
        if ":" in name:
            return name
        if name in (installed := self._installed()):
            return installed[name]
        raise InputError(f"unknown {self.kind} {name!r}; {suggest(name, self.names())}")

    def load(self, name: str) -> Any:
        if self.chain and len(split_chain(name)) > 1:
            return import_object(self.chain)(name)
        return import_object(self.locate(name))

    def is_built_in(self, name: str) -> bool:
        """Whether loading this name imports only FedThorn's own code."""
        *transforms, last = split_chain(name) if self.chain else [name]
        return last in self.built_in and all(one in TRANSFORMS.built_in for one in transforms)

    def _installed(self) -> dict[str, str]:
        return {entry.name: entry.value for entry in entry_points(group=self.entry_point_group)}


STRATEGIES = Catalog(
    "strategy",
    "fedthorn.rules",
    "fedthorn.strategies",
    {
        "thorn": "rules.thorn.rule:Thorn",
        "tofi": "rules.tofi:ToFi",
        "reference-search": "rules.reference_search:ReferenceSearch",
        "fedavg": "rules.fedavg:FedAvg",
        "fedprox": "rules.fedprox:FedProx",
        "krum": "rules.krum:Krum",
        "geomedian": "rules.geomedian:GeoMedian",
        "faba": "rules.faba:Faba",
        "zeno": "rules.zeno:Zeno",
        "median": "rules.median:Median",
        "trimmed-mean": "rules.trimmed_mean:TrimmedMean",
        "multi-krum": "rules.multi_krum:MultiKrum",
        "bulyan": "rules.bulyan:Bulyan",
        "centered-clipping": "rules.centered_clipping:CenteredClipping",
        "fltrust": "rules.fltrust:FLTrust",
        "flame": "rules.flame:Flame",
        "dnc": "rules.dnc:DnC",
        "signguard": "rules.signguard:SignGuard",
        "foolsgold": "rules.foolsgold:FoolsGold",
        "fedta": "fedta.config:FedTAConfig",
        "oracle": "rules.oracle:Oracle",
        "server-only": "rules.server_only:ServerOnly",
        "pooled": "controls:Pooled",
        "alone": "controls:Alone",
    },
    chain="fedthorn.strategies.transforms.chain:chain",
)

TRANSFORMS = Catalog(
    "transform",
    "fedthorn.steps",
    "fedthorn.strategies.transforms",
    {
        "clip": "clip:Clip",
        "nnm": "nnm:NearestNeighbourMixing",
        "bucketing": "bucketing:Bucketing",
        "noise": "noise:Noise",
    },
)

METHODS = Catalog(
    "method",
    "fedthorn.methods",
    "fedthorn.strategies.methods",
    {"none": "base:Method", "scaffold": "scaffold:Scaffold"},
)

ATTACKS = Catalog(
    "attack",
    "fedthorn.attacks",
    "fedthorn.client.attacks",
    {
        "none": "base:Attack",
        "gaussian": "gaussian:Gaussian",
        "wrong-label": "wrong_label:WrongLabel",
        "one-bit": "one_bit:OneBit",
        "label-flip": "label_flip:LabelFlip",
        "class-flip": "class_flip:ClassFlip",
        "sign-flip": "sign_flip:SignFlip",
        "alie": "alie:Alie",
        "ipm": "ipm:Ipm",
        "alie-paper": "alie:PaperAlie",
        "alie-tuned": "tuned:TunedAlie",
        "ipm-tuned": "tuned:TunedIpm",
        "min-max": "min_max:MinMax",
        "min-sum": "min_sum:MinSum",
        "fang-trim": "fang_trim:FangTrim",
        "fang-krum": "fang_krum:FangKrum",
        "poisoned-fl": "poisoned_fl:PoisonedFL",
        "mimic": "mimic:Mimic",
        "mimic-fixed": "mimic:FixedMimic",
        "free-rider": "free_rider:FreeRider",
        "backdoor": "backdoor:Backdoor",
        "adaptive": "adaptive:Adaptive",
        "adaptive-backdoor": "adaptive_backdoor:AdaptiveBackdoor",
        "false-size": "false_size:FalseSize",
        "sleeper": "sleeper:Sleeper",
        "creep": "creep:Creep",
        "malformed": "malformed:Malformed",
    },
)

OBSERVERS = Catalog("observer", "fedthorn.observers", "fedthorn.server", {})

MODELS = Catalog(
    "model",
    "fedthorn.models",
    "fedthorn.core.training",
    {
        "linear": "networks:linear",
        "mlp": "networks:mlp",
        "mlp-medium": "networks:mlp_medium",
        "mlp-large": "networks:mlp_large",
        "lenet": "networks:lenet",
        "cnn": "networks:cnn",
        "cnn-medium": "networks:cnn_medium",
        "cnn-large": "networks:cnn_large",
        "resnet18": "networks:resnet18",
        "resnet18-gn": "networks:resnet18_gn",
        "unet": "unet:unet",
        "unet-medium": "unet:unet_medium",
        "unet-large": "unet:unet_large",
    },
)

HUBS = {
    "hf": "fedthorn.core.hubs.hugging_face:HuggingFace",
    "timm": "fedthorn.core.hubs.timm_models:Timm",
}
"""Where pretrained models come from, by the prefix of their names."""

TASKS = {
    "classification": "fedthorn.core.tasks.classification:Classification",
    "regression": "fedthorn.core.tasks.regression:Regression",
    "counts": "fedthorn.core.tasks.counts:Counts",
    "survival": "fedthorn.core.tasks.survival:Survival",
    "language-model": "fedthorn.core.tasks.language_model:LanguageModel",
    "multi-label": "fedthorn.core.tasks.multi_label:MultiLabel",
    "segmentation": "fedthorn.core.tasks.segmentation:Segmentation",
}

DATA_SETS = {
    "digits": "1,797 handwritten digits, 8 x 8; built in, no download",
    "mnist": "70,000 handwritten digits, 28 x 28",
    "fashion-mnist": "70,000 garments in 10 classes, 28 x 28",
    "cifar10": "60,000 colour photos in 10 classes, 32 x 32",
    "cifar100": "60,000 colour photos in 100 classes, 32 x 32",
}


def names_code(location: str) -> bool:
    """Whether a place to get data from is `module:function`, and not a path."""
    module, _, name = location.rpartition(":")
    return bool(module) and name.isidentifier() and not os.path.exists(location)  # noqa: PTH110 (it never raises)


def is_pretrained(name: str) -> bool:
    return name.partition(":")[0] in HUBS


def anchor(reference: str, *folders: Path) -> str:
    """Turn `module:name` into `/path/module.py:name` if one of the folders holds that file.

    Anchored, it names the same code from any working directory and in any worker.
    """
    anchored = "+".join(_anchor_one(part, folders) for part in split_chain(reference))
    hub, _, source = anchored.partition(":")
    if hub in HUBS and source:  # a pretrained model may lie in a folder
        for place in (folder / os.path.expanduser(source) for folder in folders):  # noqa: PTH111
            if os.path.isdir(place):  # noqa: PTH112 (neither of the two ever raises)
                return f"{hub}:{place.resolve()}"
    return anchored


def _anchor_one(reference: str, folders: Iterable[Path]) -> str:
    module, _, name = reference.rpartition(":")
    file = module if module.endswith(".py") else f"{module.replace('.', '/')}.py"
    for folder in folders:
        if module and (folder / file).is_file():
            return f"{(folder / file).resolve()}:{name}"
    return reference


def split_chain(name: str) -> list[str]:
    """`clip+mine:Noise+median` as its three names. A plus within a file's path splits nothing."""
    parts = []
    while match := _FIRST_IN_CHAIN.match(name):
        parts.append(match[1])
        name = name[match.end() :]
    return [*parts, name]


def short_name(name: str) -> str:
    """The same name without the folders of the files in it."""
    if is_pretrained(name):
        return name
    return "+".join(Path(part).name or part for part in split_chain(name))


def import_object(reference: str) -> Any:
    """Import `module:name` or `file.py:name`."""
    if is_object(reference):
        return find_object(reference)
    location, _, name = reference.rpartition(":")
    try:
        module = _import_file(location) if location.endswith(".py") else import_module(location)
        return reduce(getattr, name.split("."), module)
    except Exception as error:
        raise InputError(f"cannot load {reference}: {type(error).__name__}: {error}") from error


@cached_for_call
def _import_file(location: str) -> ModuleType:
    path = LOCAL_COPIES.get(Path(location), Path(location).resolve())
    spec = spec_from_file_location(f"_fedthorn_user_{path.stem}", path)
    assert spec and spec.loader, "a .py path always has a loader"
    if Path(location) in LOCAL_COPIES:
        # Ray passes on the driver's working folder, which may hold older files here.
        sys.path[:] = [one for one in sys.path if Path(one).resolve() != Path(location).parent]
    sys.path.append(str(path.parent))  # so that it can import its neighbours
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
