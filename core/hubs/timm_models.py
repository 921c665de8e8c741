"""`timm:NAME`: an image model from timm's registry, from the Hugging Face Hub, or from a folder."""

import json
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image

from fedthorn.core.errors import InputError
from fedthorn.core.hubs.base import Hub, Network, Transform
from fedthorn.core.tasks.signature import Signature


class Timm(Hub):
    def image_format(self, side: int | None) -> tuple[int, dict[str, Any]]:
        settings = timm.data.resolve_data_config({}, self._config())
        channels, *size = settings["input_size"]
        settings["input_size"] = [channels, *([side, side] if side else size)]
        settings["interpolation"] = settings["interpolation"].replace("random", "bilinear")
        return channels, json.loads(json.dumps(settings))

    @staticmethod
    def transform(settings: dict[str, Any]) -> Transform:
        try:  # resolving them again drops all but the keys of evaluation
            steps = timm.data.create_transform(**timm.data.resolve_data_config({}, settings))
        except Exception as error:
            raise InputError(f"timm cannot prepare images as the schema says: {error}") from error

        def run(image: Image.Image | Tensor) -> Tensor:
            if isinstance(image, Tensor):  # timm pads only images of Pillow's
                pads = settings.get("crop_mode") == "border"
                image = to_pil_image(image.byte()) if pads else image / 255
            result: Tensor = steps(image)
            return result

        return run

    def network(self, signature: Signature, outputs: int) -> Network:
        if len(signature.shape) != 3:
            raise InputError(f"timm's models take images, but this data is {signature.kind}")
        options: dict[str, Any] = {"num_classes": outputs, "in_chans": signature.shape[0]}
        if (config := self._config()).get("fixed_input_size"):
            options["img_size"] = tuple(signature.shape[1:])
        with self.loading():
            model: Any = timm.create_model(self._name, pretrained=True, **options)
        heads = found if isinstance(found := model.get_classifier(), tuple) else (found,)
        # timm renews a head only if its size differs. Format 1 keeps the old one, which is among
        # LoRA's frozen weights.
        if signature.format > 1 and outputs == config.get("num_classes"):
            for part in (part for head in heads for part in head.modules()):
                if isinstance(part, nn.Linear | nn.Conv2d):
                    part.reset_parameters()
        return Network(model, [name for name, part in model.named_modules() if part in heads])

    @property
    def _name(self) -> str:
        if Path(self.source).is_absolute():
            return f"local-dir:{self.source}"
        on_hub = "/" in self.source and ":" not in self.source
        return f"hf-hub:{self.source}" if on_hub else self.source

    def _config(self) -> dict[str, Any]:
        with self.loading(), torch.device("meta"):  # no weights are fetched or made
            model: Any = timm.create_model(self._name)
        return dict(model.pretrained_cfg)
