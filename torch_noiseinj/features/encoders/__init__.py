"""Image and text encoders from Hugging Face, with their own preprocessing. They need the extra ``pretrained``."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from torch_noiseinj._util.checks import check_count
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.modules import seeded
from torch_noiseinj.features.encoders.images import image_encoder
from torch_noiseinj.features.encoders.texts import text_encoder


@contextlib.contextmanager
def loading(name: str | Path) -> Iterator[tuple[Any, str]]:
    """Yield the library ``transformers`` and the folder or hub name of a model, for a block that loads that model.

    In the block, logging is silenced and the global generators are seeded. A failure to load becomes a ``ValueError``
    that names the model, followed by the reason.
    """
    try:
        import transformers
    except ImportError as error:
        raise ValueError(
            f"a pretrained model needs the library transformers, which cannot be imported ({error}). Install it with: "
            "pip install 'torch_noiseinj[pretrained]'"
        ) from error
    folder = Path(name).expanduser()
    former_logging_level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # otherwise it logs every request, and warns that the model's head is unused
    try:
        with seeded(CPU, 0):
            yield transformers, str(folder if folder.is_dir() else name)
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        hint = "Is that a folder, or a name on the Hugging Face hub such as facebook/dinov2-small? "
        raise ValueError(
            f"cannot load the pretrained model {str(name)!r}. {'' if folder.is_dir() else hint}{reason}"
        ) from error
    finally:
        logging.disable(former_logging_level)


def load_weights(auto_class: Any, location: str, dtype: str) -> tuple[Any, bool]:
    """Load a model with one of the ``Auto`` classes of transformers. Return it, and whether no weights were missing.

    Only the pooler's weights may be missing, so the flag tells whether the pooler's output can be used.
    """
    model, report = auto_class.from_pretrained(location, dtype=dtype, output_loading_info=True, trust_remote_code=False)
    missing = sorted(report["missing_keys"])  # these weights would be random
    if missing_outside_pooler := [key for key in missing if not key.startswith("pooler.")]:
        raise ValueError(
            f"The model's files have no weights for {missing_outside_pooler[0]}, so those would be random. "
            "Choose a complete checkpoint"
        )
    return model, not missing


def _load_headless_classifier(transformers: Any, location: str, dtype: str) -> Any:
    """Load a model that was saved as an image classifier, and replace its last layer by the identity.

    Return ``None`` for any other model, or if that layer is not called ``classifier``.
    """
    config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=False)
    if not any(name.endswith("ForImageClassification") for name in config.architectures or ()):
        return None
    model, _ = load_weights(transformers.AutoModelForImageClassification, location, dtype)
    if not hasattr(model, "classifier"):
        return None
    model.classifier = nn.Identity()
    return model


def load_encoder(name: str | Path, image_size: int | None = None, dtype: str = "float32") -> nn.Module:
    """Load an image or text encoder, in eval mode, by its name on the hub or from a folder.

    No code that comes with the model is run. ``image_size`` replaces the size to which its processor scales images.
    In half precision the features would vary with the device and the batch, so only ``dtype="auto"`` keeps that.
    """
    image_size = None if image_size is None else check_count("image_size", image_size)
    with loading(name) as (transformers, location):
        model, has_pooler = _load_headless_classifier(transformers, location, dtype), False
        if model is None:
            model, has_pooler = load_weights(transformers.AutoModel, location, dtype)
            model = getattr(model, "vision_model", model)  # of a model such as CLIP, take the half that reads images
        if model.main_input_name == "pixel_values":
            processor = transformers.AutoImageProcessor.from_pretrained(location, trust_remote_code=False)
            return image_encoder(model, processor, image_size, has_pooler).eval()
        if model.main_input_name != "input_ids":
            raise ValueError(f"The model reads {model.main_input_name}, but only images and text are supported")
        if image_size is not None:
            raise ValueError("The model reads text, so image_size does not apply to it. Leave that unset")
        return text_encoder(transformers, model, location).eval()
