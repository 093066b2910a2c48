"""Pretrained encoders as format 2 ran them.

A stored readout is only right for the features that it was fitted on. For some encoders, format 2 resized or pooled
otherwise than their own processor and head do, so its saved models and pickles keep those steps.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_noiseinj.features import Pretrained
from torch_noiseinj.features.encoders import load_weights, loading
from torch_noiseinj.features.encoders.images import ImageEncoder, options_for
from torch_noiseinj.features.encoders.pixels import Resize, interpolation_of, with_channels
from torch_noiseinj.features.encoders.texts import TextEncoder
from torch_noiseinj.features.network import Network

_LENGTH = 512  # the most tokens of a text that format 2 read
_UNCROPPED_SIZE = 384  # from this many pixels on, format 2 resized an image without a margin to crop


@dataclass(frozen=True)
class _Steps:
    """Prepares images for an encoder as format 2 did: sets their channels, resizes them, and normalises them."""

    resize: Resize
    moments: tuple[Any, Any]  # the mean and the std of each channel
    channels: int

    def __call__(self, images: Tensor) -> Tensor:
        mean, std = (torch.tensor(moment, device=images.device).view(-1, 1, 1) for moment in self.moments)
        return (self.resize(with_channels(images, self.channels)) - mean) / std


class PickledImageEncoder(ImageEncoder):
    """An image encoder as format 2 stored it. Its features are the pooler's output, or else the first token."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "steps" not in state:
            resize = Resize(state["size"], state["crop"], state["mode"])
            self.steps = _Steps(resize, state["moments"], getattr(self.model.config, "num_channels", 3))

    def pooled(self, output: Any) -> Tensor:
        pooled = output.get("pooler_output") if self.has_pooler else None
        return output.last_hidden_state[:, 0] if pooled is None else pooled


class PickledTextEncoder(TextEncoder):
    """A text encoder as format 2 pickled it. Its features are always the mean over the tokens."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.length = min(self.tokenizer.model_max_length, _LENGTH)
        self.poolings, self.head, self.lower_case = ["mean"], nn.Sequential(), False


def _resize(settings: dict[str, Any], image_size: int | None) -> Resize:
    """Return how format 2 resized and cropped images, given the ``settings`` of a model's image processor."""
    mode, size = interpolation_of(settings), settings["size"].get("shortest_edge")
    if image_size is not None:
        return Resize(image_size, (image_size, image_size), mode)
    crop = settings.get("crop_size") if settings.get("do_center_crop") else None
    if size and not crop:
        return Resize(
            int(size / (settings.get("crop_pct") or 1)) if size < _UNCROPPED_SIZE else size, (size, size), mode
        )
    size = size or (settings["size"]["height"], settings["size"]["width"])
    return Resize(size, crop and (crop["height"], crop["width"]), mode)


def _load(name: str, image_size: int | None = None) -> nn.Module:
    """Load a pretrained model by its name, wrapped so that it gives the same features as in format 2."""
    with loading(name) as (transformers, location):
        model, has_pooler = load_weights(transformers.AutoModel, location)
        model = getattr(model, "vision_model", model)
        if model.main_input_name != "pixel_values":
            tokenizer = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False)
            return TextEncoder(
                model, tokenizer, min(tokenizer.model_max_length, _LENGTH), ["mean"], nn.Sequential(), False
            )
        settings = transformers.AutoImageProcessor.from_pretrained(location, trust_remote_code=False).to_dict()
        moments = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else (0, 1)
        steps = _Steps(_resize(settings, image_size), moments, getattr(model.config, "num_channels", 3))
        return PickledImageEncoder(model, steps, has_pooler, options_for(model, image_size))


@dataclass(frozen=True)
class PretrainedInFormat2(Pretrained):
    """The feature map of a model that was saved in format 2 with ``features=pretrained``."""

    name = "pretrained in format 2"

    @functools.cached_property
    def runner(self) -> Network:
        return self.network or self.checked(_load(**self.recipe).eval())
