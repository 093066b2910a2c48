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
    """Yield the library ``transformers`` and the model's location. Whatever fails in the block names the model."""
    try:
        import transformers
    except ImportError as error:
        raise ValueError(
            f"a pretrained model needs the extra: pip install 'torch_noiseinj[pretrained]' ({error})"
        ) from error
    folder, silenced = Path(name).expanduser(), logging.root.manager.disable
    logging.disable(logging.WARNING)  # or every request is logged, and the head that is left out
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
        logging.disable(silenced)


def load_weights(auto_class: Any, location: str) -> tuple[Any, bool]:
    """The model, and whether the file has weights for its pooler. No other weights may be missing."""
    model, report = auto_class.from_pretrained(location, output_loading_info=True, trust_remote_code=False)
    missing = sorted(report["missing_keys"])  # these weights would be random
    if lacking := [key for key in missing if not key.startswith("pooler.")]:
        raise ValueError(f"It has no weights for {lacking[0]}")
    return model, not missing


def _classifier(transformers: Any, location: str) -> Any:
    """If the model was saved as a classifier of images: that classifier without its last layer. Else ``None``."""
    config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=False)
    if not any(name.endswith("ForImageClassification") for name in config.architectures or ()):
        return None
    model, _ = load_weights(transformers.AutoModelForImageClassification, location)
    if not hasattr(model, "classifier"):
        return None
    model.classifier = nn.Identity()
    return model


def load_encoder(name: str | Path, image_size: int | None = None) -> nn.Module:
    """Load an encoder by its name on the hub, or from a folder. No code of the model's own is run."""
    image_size = None if image_size is None else check_count("image_size", image_size)
    with loading(name) as (transformers, location):
        model, has_pooler = _classifier(transformers, location), False
        if model is None:
            model, has_pooler = load_weights(transformers.AutoModel, location)
            model = getattr(model, "vision_model", model)
        if model.main_input_name == "pixel_values":
            processor = transformers.AutoImageProcessor.from_pretrained(location, trust_remote_code=False)
            return image_encoder(model, processor, image_size, has_pooler).eval()
        if model.main_input_name != "input_ids":
            raise ValueError(f"It reads {model.main_input_name}, and only images and text are supported")
        if image_size is not None:
            raise ValueError("It reads text, and so has no image_size")
        return text_encoder(transformers, model, location).eval()
