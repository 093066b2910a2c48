"""From image files, or Pillow's images, to one array of pixels."""

import contextlib
import struct
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.memory import check_memory
from torch_noiseinj.data.readers.array_files import BYTES_PER_ENTRY
from torch_noiseinj.data.readers.names import listed

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".avif"}
LARGEST_SIDE = 224
_DAMAGE = (OSError, ValueError, SyntaxError, TypeError, struct.error, Image.DecompressionBombError)
_SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap the width and the height
_LEAST_CONTRAST = 0.25  # of its nominal range; pixels that span less are stretched to fill [0, 1]

Source = Path | Image.Image
Shape = tuple[int, ...]  # channels, height and width
Range = tuple[float, float]  # the pixel values that become 0 and 1
Value = TypeVar("Value")


class Pixels(NamedTuple):
    """Images as (images, channels, height, width): bytes, or else floats of about [0, 1]."""

    values: np.ndarray
    deep_range: Range | None  # by which the images of more than 8 bits were scaled, if there were any


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[Image.Image]:
    if not isinstance(source, Path):
        yield source
        return
    # Given a file's name, Pillow maps it into memory, which scrambles a TIFF that has to be turned.
    with source.open("rb") as file, Image.open(file) as image:
        yield image


def _for_each(sources: Sequence[Source], work: Callable[[int, Image.Image], Value]) -> list[Value]:
    """Do the work on every image and its position. One refusal names all that cannot be read."""
    results, problems = [], {}
    for index, source in enumerate(sources):
        try:
            with _opened(source) as image:
                results.append(work(index, image))
        except _DAMAGE as error:
            cause = "it is no image of a known kind" if isinstance(error, UnidentifiedImageError) else str(error)
            problems[source if isinstance(source, Path) else Path(f"number {index}")] = cause
    if problems:
        (path, cause), *others = problems.items()
        more = f". Nor can {len(others)} more: {listed(each.name for each, _ in others)}" if others else ""
        raise ValueError(f"the image {str(path)!r} cannot be read ({cause}){more}. Remove or replace such files")
    return results


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    try:
        return ImageOps.exif_transpose(image) or image
    except _DAMAGE as error:
        raise ValueError(f"its EXIF tags are damaged: {error}") from error


def _upright_size(image: Image.Image) -> tuple[int, int]:
    """The width and the height, once the image is turned as its EXIF tags say."""
    if Image.Image.getexif(image).get(ExifTags.Base.Orientation) not in _SIDEWAYS:  # PNG's own would decode the file
        return image.size
    return _upright(image).size if image.format == "TIFF" else (image.height, image.width)  # Pillow may turn a TIFF


def common_shape(sources: Sequence[Source], side: int | None) -> tuple[Shape, list[str]]:
    """The shape in which to read the images, and a note if that changes their size."""
    sizes, modes = zip(*_for_each(sources, lambda _, image: (_upright_size(image), image.mode)), strict=True)
    channels = 1 if all(mode in ("1", "L", "LA") or _is_deep_grey(mode) for mode in modes) else 3
    if side is None and len(set(sizes)) == 1 and max(sizes[0]) <= LARGEST_SIDE:
        return (channels, *sizes[0][::-1]), []
    side = side or min(int(np.median([min(size) for size in set(sizes)])), LARGEST_SIDE)
    return (channels, side, side), [f"Scaled and cropped each image to {side} by {side} pixels (data.image_size)."]


def _is_deep_grey(mode: str) -> bool:
    return mode == "F" or mode.startswith("I")


def _deep_colours(image: Image.Image) -> np.ndarray | None:
    """The channels of a colour file with 16 bits for each, as (channels, height, width); ``None`` for other images.

    Pillow keeps only the high byte of such a value. Decoding the file again in the other byte order gives the low one.
    """
    tiles, path = getattr(image, "tile", []), getattr(getattr(image, "fp", None), "name", None)
    raw_mode = tiles and (tiles[0][3] if isinstance(tiles[0][3], str) else next(iter(tiles[0][3] or ()), None))
    if not (path and isinstance(raw_mode, str) and raw_mode[:-1] in ("RGB;16", "RGBA;16", "RGBX;16")):
        return None
    is_big_endian = raw_mode[-1] == "B" or (raw_mode[-1] == "N" and sys.byteorder == "big")
    swapped = raw_mode[:-1] + ("L" if is_big_endian else "B")
    with _opened(Path(path)) as opened:
        again: Any = opened
        arguments = [swapped if isinstance(tile[3], str) else (swapped, *tile[3][1:]) for tile in tiles]
        again.tile = [tile._replace(args=own) for tile, own in zip(again.tile, arguments, strict=True)]
        values = 256.0 * np.asarray(_upright(image)) + np.asarray(_upright(again))
    return values.transpose(2, 0, 1)[:3]


def _deep_values(image: Image.Image) -> np.ndarray | None:
    """The values of an image of more than 8 bits, as (channels, height, width); ``None`` for other images."""
    if not _is_deep_grey(image.mode):
        return _deep_colours(image)
    values = np.asarray(_upright(image), np.float64)[None]
    if not np.isfinite(values).all():
        raise ValueError("some of its pixels are NaN or infinite")
    return values


def _fitted(values: np.ndarray, shape: Shape) -> np.ndarray:
    """Channels of any values, scaled and cropped about their centre."""
    values = values.mean(0, keepdims=True) if shape[0] == 1 else values
    channels = [ImageOps.fit(Image.fromarray(each.astype(np.float32)), (shape[2], shape[1])) for each in values]
    return np.broadcast_to(np.stack(list(map(np.asarray, channels))), shape)


def _bytes(image: Image.Image, shape: Shape) -> np.ndarray:
    """In 8 bits: upright, on white where the image is transparent, and scaled and cropped about its centre."""
    image = _upright(image)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits, not scale them
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = ImageOps.fit(image.convert("L" if shape[0] == 1 else "RGB"), (shape[2], shape[1]))
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def range_of(lowest: float, highest: float) -> Range:
    """The scale for pixels of more than 8 bits that run from ``lowest`` to ``highest``.

    A file does not say how many of its bits the camera used, so the scale is the fewest bits that hold the values.
    """
    nominal = 1.0 if highest <= 1 else 2.0 ** int(np.ceil(highest)).bit_length() - 1
    if lowest == highest or (lowest >= 0 and highest - lowest >= _LEAST_CONTRAST * nominal):
        return 0.0, nominal
    return lowest, highest


def _check_size(sources: Sequence[Source], shape: Shape) -> None:
    advice = f"{len(sources):,} images of {shape[1]} by {shape[2]} pixels; lower data.image_size"
    check_memory(BYTES_PER_ENTRY * len(sources) * int(np.prod(shape)), CPU, advice)


def read_images(sources: Sequence[Source], shape: Shape, deep_range: Range | None = None) -> Pixels:
    """Read the images in that shape. All of more than 8 bits get one scale: ``deep_range``, or else their own."""
    _check_size(sources, shape)
    images, deep = np.zeros((len(sources), *shape), np.uint8), {}

    def read(index: int, image: Image.Image) -> Range | None:
        if (values := _deep_values(image)) is None:
            images[index] = _bytes(image, shape)
            return None
        deep[index] = _fitted(values, shape)
        return float(values.min()), float(values.max())

    extremes = [each for each in _for_each(sources, read) if each is not None]
    if not deep:
        return Pixels(images, None)
    low, high = deep_range or range_of(float(np.min(extremes)), float(np.max(extremes)))
    scaled = images / np.float32(255)
    for index, values in deep.items():
        scaled[index] = (values - low) / (high - low)
    return Pixels(scaled, (low, high))


def read_like(sources: Sequence[Source], shape: Shape, deep_range: Range | None) -> np.ndarray:
    """Read new images on the scale of the training images, which had 8 bits if there is no ``deep_range``."""
    if deep_range is not None:
        return read_images(sources, shape, deep_range).values
    _check_size(sources, shape)
    modes, images = zip(*_for_each(sources, lambda _, image: (image.mode, _bytes(image, shape))), strict=True)
    if any(map(_is_deep_grey, modes)):
        warnings.warn(
            "the training images had 8 bits, but some of the new ones have more. Their whole numbers were taken to "
            "reach 65535, and their fractions 255. If they do not, convert them to 8 bits first",
            stacklevel=2,
        )
    return np.stack(images)
