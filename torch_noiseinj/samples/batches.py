"""Samples of any shape. The fits hold them as flat rows of floats, and a user's code sees them as they were given."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torch_noiseinj._util.tensors import check_finite, is_sparse, real_tensor

LONGEST_TEXT = 4096  # characters; the rest of a text is cut off
_TOKENS = (torch.int32, torch.int64)
_CHANNELS = (1, 3, 4)


class Form(NamedTuple):
    """The shape and the dtype of a sample. Text has no dtype, and its row holds its code points.

    ``uint8`` marks images that a user's code gets as bytes. Their rows, and their batches, hold pixels in [0, 1].
    """

    shape: tuple[int, ...]
    dtype: torch.dtype | None

    @property
    def is_text(self) -> bool:
        return self.dtype is None

    @property
    def is_bytes(self) -> bool:
        return self.dtype == torch.uint8

    @property
    def is_continuous(self) -> bool:
        return self.dtype is not None and (self.dtype.is_floating_point or self.is_bytes)

    def batch(self, rows: Tensor) -> Any:
        """A copy, as a tensor or a list of strings."""
        if self.dtype is None:
            return np.ascontiguousarray(rows.cpu().numpy(), np.uint32).view(f"U{rows.shape[1]}")[:, 0].tolist()
        return rows.to(torch.float32 if self.is_bytes else self.dtype, copy=True).reshape(len(rows), *self.shape)

    def rows(self, batch: Any, like: Tensor) -> Tensor:
        return (text_rows(batch, self.shape[0]) if self.dtype is None else batch.reshape(len(batch), -1)).to(like)


def text_length(texts: Any) -> int:
    """There is room for an augmentation to double the longest text."""
    return min(2 * max(map(len, texts)) + 1, LONGEST_TEXT)


def text_rows(texts: Any, length: int | None = None) -> Tensor:
    texts = list(texts)
    length = length or text_length(texts)
    return torch.from_numpy(np.array(texts, f"U{length}").view(np.uint32).astype(np.float32).reshape(-1, length))


def are_texts(x: Any) -> bool:
    if not isinstance(x, list | tuple | pd.Series | np.ndarray) or not len(x):
        return False
    return all(isinstance(each, str) for each in x)


def as_rows(name: str, x: Any, *, keeps_integers: bool = False) -> tuple[Tensor, Form]:
    """Rows in float32 where that loses nothing. With ``keeps_integers``, int32 and int64 are IDs, not quantities."""
    if are_texts(x):
        rows = text_rows(x)
        return rows, Form((rows.shape[1],), None)
    values = real_tensor(name, x)
    if values.ndim < 2 or not values.numel():
        raise ValueError(f"{name} must have the shape (samples, ...) and not be empty, got {tuple(values.shape)}")
    is_wide = values.dtype in (torch.float64, *_TOKENS)
    rows = check_finite(name, values.to(torch.float64 if is_wide else torch.float32).reshape(len(values), -1))
    keeps = values.is_floating_point() or (keeps_integers and values.dtype in _TOKENS)
    return rows, Form(tuple(values.shape[1:]), values.dtype if keeps else torch.float32)


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """Of one image."""
    return len(shape) == 3 and shape[-1] in _CHANNELS and shape[0] not in _CHANNELS


def is_image(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 or has_channels_last(shape) or (len(shape) == 3 and shape[0] in _CHANNELS)


def are_byte_images(x: Any) -> bool:
    """Whether a batch, or a list of samples, holds bytes in the shape of images."""
    if not isinstance(x, Tensor | np.ndarray | list | tuple) or not len(x) or is_sparse(x):
        return False
    return str(getattr(x[0], "dtype", None)).endswith("uint8") and is_image(tuple(x[0].shape))


def channels_first(images: Tensor) -> Tensor:
    shape = tuple(images.shape[1:])
    if not is_image(shape):
        raise ValueError(
            "images must have the shape (n, height, width), with 1, 3 or 4 channels before or after those two if they "
            f"have any; got {tuple(images.shape)}"
        )
    return images[:, None] if len(shape) == 2 else images.movedim(-1, 1) if has_channels_last(shape) else images


def as_images(name: str, x: Any) -> Tensor:
    """As (n, channels, height, width) in float32, with whole numbers from 0 to 255 scaled to [0, 1]."""
    values = channels_first(real_tensor(name, x))
    images = check_finite(name, values.to(torch.float32, copy=True, memory_format=torch.contiguous_format))
    is_whole = not values.is_floating_point() or not images.frac().any()
    largest = float(images.max()) if images.numel() else math.nan
    if values.dtype == torch.uint8 or (is_whole and 1 < largest <= 255):
        images /= 255
    elif largest > 16:  # noise may have taken pixels somewhat beyond [0, 1]
        raise ValueError(f"{name} reaches {largest:g}, but pixels must be in [0, 1], or whole numbers up to 255")
    elif float((images[:256] - 0.5).abs().gt(0.75).float().mean()) > 0.25:
        warnings.warn(
            f"the pixels of {name} run from {float(images.min()):.3g} to {largest:.3g}, but are taken to be in [0, 1]. "
            "Give images without their normalisation",
            stacklevel=2,
        )
    return images


def scale_caution(name: str, rows: Tensor, span: tuple[float, float]) -> str | None:
    """Whether ``rows`` seem to be in another unit than the training samples, whose values had the range ``span``."""
    (low, high), width = map(float, rows.aminmax()), span[1] - span[0]
    is_narrow = rows.numel() >= 100 and 0 < high - low < width / 100
    if not (is_narrow or high - low > 10 * width):
        return None
    return (
        f"{name} run from {low:.3g} to {high:.3g}, but the training samples from {span[0]:.3g} to {span[1]:.3g}. "
        "Scale them alike"
    )
