"""Pretrained encoders as they were run by the release that wrote format 2.

A stored readout is only right for the features that it was fitted on. That release resized images and pooled outputs
differently for some encoders, so its saved models and pickles keep those steps.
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

_MOST_TOKENS = 512  # that format 2 read of a text
_UNCROPPED_FROM = 384  # pixels; from this side on, format 2 ignored the processor's ``crop_pct``


@dataclass(frozen=True)
class _Format2Preprocessing:
    """The preprocessing of images in format 2: resize them, and then standardise each channel."""

    resize: Resize
    moments: tuple[Any, Any]  # the mean and the std of each channel
    channels: int

    def __call__(self, images: Tensor) -> Tensor:
        """Resize ``images``, subtract each channel's mean, and divide by its standard deviation."""
        mean, std = (torch.tensor(moment, device=images.device).view(-1, 1, 1) for moment in self.moments)
        return (self.resize(with_channels(images, self.channels)) - mean) / std


class PickledImageEncoder(ImageEncoder):
    """An image encoder from a pickle or a saved model of format 2, which preprocesses and pools as it did then."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle. One of format 2 holds loose settings instead of ``steps``, so build those from them."""
        super().__setstate__(state)
        if "steps" not in state:
            resize = Resize(state["size"], state["crop"], state["mode"])
            self.steps = _Format2Preprocessing(resize, state["moments"], getattr(self.model.config, "num_channels", 3))

    def pooled(self, output: Any) -> Tensor:
        """Return the pooler's output if the model has a trained pooler, and otherwise the first token's last state."""
        pooled = output.get("pooler_output") if self.has_pooler else None
        return output.last_hidden_state[:, 0] if pooled is None else pooled


class PickledTextEncoder(TextEncoder):
    """A text encoder from a pickle of format 2, which always took the mean over the tokens, with no further layers."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle of format 2, and set the attributes that it lacks to what that release always did."""
        super().__setstate__(state)
        self.length = min(self.tokenizer.model_max_length, _MOST_TOKENS)
        self.poolings, self.head, self.lower_case = ["mean"], nn.Sequential(), False


def _format2_resize(settings: dict[str, Any], image_size: int | None) -> Resize:
    """Return the scaling and cropping that format 2 derived from the ``settings`` of an image processor.

    ``image_size``, if set, replaces the processor's size. ``Resize`` takes the size to scale to, which is the shortest
    edge or (height, width), then the (height, width) to crop to, if any, and the mode of interpolation.
    """
    mode, shortest_edge = interpolation_of(settings), settings["size"].get("shortest_edge")
    if image_size is not None:
        return Resize(image_size, (image_size, image_size), mode)
    crop = settings.get("crop_size") if settings.get("do_center_crop") else None
    if shortest_edge and not crop:  # scale so that a square with that side is the share ``crop_pct`` of the image
        kept_share = (settings.get("crop_pct") or 1) if shortest_edge < _UNCROPPED_FROM else 1
        return Resize(int(shortest_edge / kept_share), (shortest_edge, shortest_edge), mode)
    size = shortest_edge or (settings["size"]["height"], settings["size"]["width"])
    return Resize(size, crop and (crop["height"], crop["width"]), mode)


def _load_as_in_format2(name: str, image_size: int | None = None) -> nn.Module:
    """Load the image or text encoder ``name`` with the preprocessing and the pooling that format 2 used."""
    with loading(name) as (transformers, location):
        model, has_pooler = load_weights(transformers.AutoModel, location, dtype="auto")
        model = getattr(model, "vision_model", model)
        if model.main_input_name != "pixel_values":
            tokenizer = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False)
            length = min(tokenizer.model_max_length, _MOST_TOKENS)
            return TextEncoder(model, tokenizer, length, poolings=["mean"], head=nn.Sequential(), lower_case=False)
        settings = transformers.AutoImageProcessor.from_pretrained(location, trust_remote_code=False).to_dict()
        moments = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else (0, 1)
        channels = getattr(model.config, "num_channels", 3)
        steps = _Format2Preprocessing(_format2_resize(settings, image_size), moments, channels)
        return PickledImageEncoder(model, steps, has_pooler, options_for(model, image_size))


@dataclass(frozen=True)
class PretrainedInFormat2(Pretrained):
    """The feature map of a model that was saved in format 2 with ``features=pretrained``."""

    name = "pretrained in format 2"

    @functools.cached_property
    def runner(self) -> Network:
        """The encoder, loaded on first use with the steps of format 2, and checked to be the same as at the fit."""
        return self.network or self.checked(_load_as_in_format2(**self.recipe).eval())
