"""`timm:NAME`: an image model from timm's registry, from the Hugging Face Hub, or from a folder."""

from pathlib import Path
from typing import Any

import timm
import torch

from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.training.hubs.base import Hub, ImageFormat, Network


class Timm(Hub):
    def image_format(self) -> ImageFormat:
        config = self._config()
        shape, squash = config["input_size"], config.get("crop_mode") == "squash"
        short_side = None if squash else int(min(shape[1:]) / config.get("crop_pct", 1))
        resample = config["interpolation"].replace("random", "bilinear")
        return ImageFormat(shape, config["mean"], config["std"], resample, short_side)

    def network(self, schema: Schema) -> Network:
        if len(schema.shape) != 3:
            raise InputError(f"timm's models take images, but this data is {schema.kind}")
        options: dict[str, Any] = {"num_classes": schema.outputs, "in_chans": schema.shape[0]}
        if self._config().get("fixed_input_size"):
            options["img_size"] = tuple(schema.shape[1:])
        with self.loading():
            model: Any = timm.create_model(self._name, pretrained=True, **options)
        heads = found if isinstance(found := model.get_classifier(), tuple) else (found,)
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
