"""A pretrained image model as a function from pixels in [0, 1] to features."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torch_noiseinj._util.modules import seeded
from torch_noiseinj.features.encoders.pixels import ProcessorSteps


class ImageEncoder(nn.Module):
    """A pretrained image model as a module from pixels in [0, 1] to the features that its own classifier would read.

    ``steps`` resizes and normalises the pixels. ``has_pooler`` says whether the model's pooler has trained weights.
    ``options`` are further arguments of the model's ``forward``.
    """

    reads = "images"

    def __init__(
        self, model: Any, steps: Callable[[Tensor], Tensor], has_pooler: bool, options: dict[str, Any]
    ) -> None:
        super().__init__()
        self.model, self.steps, self.has_pooler, self.options = model, steps, has_pooler, options

    def pooled(self, output: Any) -> Tensor:
        """Reduce the model's ``output`` to the features of each image.

        These are the first that exist of: what its classifier reads, its pooler's output, its class token, and the mean
        of its last layer over all positions.
        """
        if "logits" in output:  # the classifier's last layer is the identity, so these are its inputs
            return output.logits
        if self.has_pooler and output.get("pooler_output") is not None:
            return output.pooler_output
        states = output.last_hidden_state
        if states.ndim == 4:  # (n, channels, height, width)
            return states.mean((2, 3))
        has_class_token = any("cls_token" in name or "class_embedding" in name for name in self.model.state_dict())
        return states[:, 0] if has_class_token else states.mean(1)

    def forward(self, images: Tensor) -> Tensor:
        """Return the features (n, k) of ``images``, whose pixels are in [0, 1]."""
        with seeded(images.device, 0):  # a masked autoencoder shuffles its patches, even when it masks none
            output = self.model(pixel_values=self.steps(images).to(self.model.dtype), **self.options)
        return self.pooled(output).flatten(1)


def options_for(model: Any, image_size: int | None) -> dict[str, Any]:
    """Return the arguments that the model's ``forward`` needs for images of ``image_size`` instead of its usual size.

    A transformer must then interpolate its position embeddings. Other models need no arguments.
    """
    can_interpolate = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    return {"interpolate_pos_encoding": True} if image_size is not None and can_interpolate else {}


def image_encoder(model: Any, processor: Any, image_size: int | None, has_pooler: bool) -> ImageEncoder:
    """Wrap a loaded image model and its image processor as an ``ImageEncoder``, with any masking of patches off."""
    if getattr(model.config, "mask_ratio", 0):  # it would hide most patches, also in eval mode
        model.config.mask_ratio = 0.0
    steps = ProcessorSteps(processor, getattr(model.config, "num_channels", 3), image_size)
    return ImageEncoder(model, steps, has_pooler, options_for(model, image_size))
