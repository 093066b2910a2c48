"""Reading image files, or Pillow's images, into one array of pixels.

An image is called *deep* if it has more than 8 bits for each channel.
"""

import contextlib
import struct
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.memory import check_memory
from torch_noiseinj._util.threads import in_parallel
from torch_noiseinj.data.readers.array_files import BYTES_PER_ENTRY
from torch_noiseinj.data.readers.names import listed
from torch_noiseinj.data.readers.on_disk import OnDisk

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".avif"}
LARGEST_SIDE = 224  # in pixels; larger images are scaled down to this, unless data.image_size is set
# What Pillow raises for a damaged file.
_IMAGE_ERRORS = (OSError, ValueError, SyntaxError, TypeError, struct.error, Image.DecompressionBombError)
_SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap the width and the height
_MIN_USED_SHARE = 0.25  # pixels that span less than this share of their bit depth's range are stretched to fill [0, 1]
_16_TO_8_BITS = 257  # 65535 / 255

ImageSource = Path | Image.Image
Shape = tuple[int, ...]  # channels, height and width
PixelRange = tuple[float, float]  # the pixel values that become 0 and 1
Value = TypeVar("Value")


class Pixels(NamedTuple):
    """Images as (images, channels, height, width): bytes, or else floats of about [0, 1]."""

    values: np.ndarray
    deep_range: PixelRange | None  # by which the images of more than 8 bits were scaled, if there were any


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


@contextlib.contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    """Open an image file for the length of the block. An image that is already in memory is passed through."""
    if not isinstance(source, Path):
        yield source
        return
    # Given a file's name, Pillow maps it into memory, which scrambles a TIFF that has to be turned.
    with source.open("rb") as file, Image.open(file) as image:
        yield image


def _map_images(sources: Sequence[ImageSource], function: Callable[[int, Image.Image], Value]) -> list[Value]:
    """Return ``function(position, image)`` for every image. If some cannot be read, one error names them all.

    Files are decoded in several threads. Images that are open already are not, since they may share their file.
    """
    results: list[Any] = [None] * len(sources)
    causes: dict[int, str] = {}

    def process(positions: range) -> None:
        for index in positions:
            try:
                with _opened(sources[index]) as image:
                    results[index] = function(index, image)
            except _IMAGE_ERRORS as error:
                is_unknown = isinstance(error, UnidentifiedImageError)
                causes[index] = "it is no image of a known kind" if is_unknown else str(error)

    threads = torch.get_num_threads() if all(isinstance(source, Path) for source in sources) else 1
    positions_of_threads = [range(first, len(sources), threads) for first in range(min(threads, len(sources)))]
    in_parallel(process, positions_of_threads)
    if causes:
        paths = [
            source if isinstance(source, Path) else Path(f"number {index}") for index, source in enumerate(sources)
        ]
        first, *others = sorted(causes)
        more = f". Nor can {len(others)} more: {listed(paths[index].name for index in others)}" if others else ""
        raise ValueError(
            f"the image {str(paths[first])!r} cannot be read ({causes[first]}){more}. Remove or replace such files"
        )
    return results


def _upright(image: Image.Image) -> Image.Image:
    """Load an image, and turn it as its EXIF tags say."""
    image.load()
    try:
        return ImageOps.exif_transpose(image) or image
    except _IMAGE_ERRORS as error:
        raise ValueError(f"its EXIF tags are damaged: {error}") from error


def _upright_size(image: Image.Image) -> tuple[int, int]:
    """Return the width and the height that an image has once it is turned as its EXIF tags say."""
    # The base class's getexif is called because that of a PNG would decode the whole file.
    if Image.Image.getexif(image).get(ExifTags.Base.Orientation) not in _SIDEWAYS:
        return image.size
    # Pillow may have swapped the sides of a TIFF already, so only loading it tells its size.
    return _upright(image).size if image.format == "TIFF" else (image.height, image.width)


def common_shape(sources: Sequence[ImageSource], side: int | None) -> tuple[Shape, list[str]]:
    """Choose one (channels, height, width) for all images, and return it with a note if they must be resized.

    The images get one channel if all are grey. Small images of equal size keep that size, unless ``side`` is given.
    Otherwise the images become squares of that ``side``. By default it is the median of the shorter sides of the
    different sizes, up to ``LARGEST_SIDE``.
    """
    sizes_and_modes = _map_images(sources, lambda _, image: (_upright_size(image), image.mode))
    sizes, modes = zip(*sizes_and_modes, strict=True)
    channels = 1 if all(mode in ("1", "L", "LA") or _is_deep_grey(mode) for mode in modes) else 3
    if side is None and len(set(sizes)) == 1 and max(sizes[0]) <= LARGEST_SIDE:
        width, height = sizes[0]
        return (channels, height, width), []
    side = side or min(int(np.median([min(size) for size in set(sizes)])), LARGEST_SIDE)
    return (channels, side, side), [f"Scaled and cropped each image to {side} by {side} pixels (data.image_size)."]


def _is_deep_grey(mode: str) -> bool:
    """Return whether a Pillow mode is greyscale with more than 8 bits."""
    return mode == "F" or mode.startswith("I")


def _deep_colour_mode(image: Image.Image) -> str | None:
    """Return the raw mode of a 16-bit colour file, or ``None`` for any other image. Nothing is decoded.

    A raw mode is Pillow's name for how pixels are stored, such as "RGB;16B". Its last letter is the byte order.
    """
    # A tile tells Pillow how to decode a region of the file. Its fourth entry is the raw mode, or begins with it.
    if not (tiles := getattr(image, "tile", [])):
        return None
    arguments = tiles[0][3]
    raw_mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return raw_mode if isinstance(raw_mode, str) and raw_mode[:-1] in ("RGB;16", "RGBA;16", "RGBX;16") else None


def _deep_colours(image: Image.Image) -> np.ndarray | None:
    """Return a 16-bit colour file's values as (channels, height, width), or ``None`` for any other image.

    Pillow keeps only the high byte of such a value. So the file is opened again, and its tiles, which tell Pillow how
    to decode it, are given the other byte order. That yields the low byte. The byte order is the last letter of a raw
    mode such as "RGB;16B": B is big-endian, L is little-endian, and N is this machine's own.
    """
    path = getattr(getattr(image, "fp", None), "name", None)
    if not (path and (raw_mode := _deep_colour_mode(image))):
        return None
    is_big_endian = raw_mode[-1] == "B" or (raw_mode[-1] == "N" and sys.byteorder == "big")
    swapped_mode = raw_mode[:-1] + ("L" if is_big_endian else "B")
    with _opened(Path(path)) as opened:
        low_bytes: Any = opened
        low_bytes.tile = [
            tile._replace(args=swapped_mode if isinstance(tile.args, str) else (swapped_mode, *tile.args[1:]))
            for tile in low_bytes.tile
        ]
        values = 256.0 * np.asarray(_upright(image)) + np.asarray(_upright(low_bytes))
    return values.transpose(2, 0, 1)[:3]  # without any alpha channel


def _deep_values(image: Image.Image) -> np.ndarray | None:
    """Return an image of more than 8 bits as (channels, height, width), or ``None`` for any other image."""
    if not _is_deep_grey(image.mode):
        return _deep_colours(image)
    values = np.asarray(_upright(image), np.float64)[None]
    if not np.isfinite(values).all():
        raise ValueError("some of its pixels are NaN or infinite")
    return values


def _resized_channels(values: np.ndarray, shape: Shape) -> np.ndarray:
    """Scale and centre-crop float channels to ``shape``, converting between grey and colour as it requires."""
    channel_count, height, width = shape
    values = values.mean(0, keepdims=True) if channel_count == 1 else values
    channels = [ImageOps.fit(Image.fromarray(channel.astype(np.float32)), (width, height)) for channel in values]
    return np.broadcast_to(np.stack(list(map(np.asarray, channels))), shape)


def _as_bytes(image: Image.Image, shape: Shape) -> np.ndarray:
    """Return an image as bytes of that ``shape``: upright, white where transparent, scaled and centre-cropped."""
    image = _upright(image)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits, not scale them
        image = Image.fromarray((np.asarray(image) / _16_TO_8_BITS).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    channels, height, width = shape
    image = ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), (width, height))
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def choose_pixel_range(lowest: float, highest: float) -> PixelRange:
    """Return the values that become 0 and 1, for deep pixels that run from ``lowest`` to ``highest``.

    A file does not say how many of its bits the camera used, so the range is that of the fewest bits that hold the
    values. Pixels that are negative, or fill little of that range, get their own extremes instead.
    """
    bits = int(np.ceil(highest)).bit_length() if highest > 1 else 1
    full_scale = 2.0**bits - 1  # such as 4095 for 12 bits
    if lowest == highest or (lowest >= 0 and highest - lowest >= _MIN_USED_SHARE * full_scale):
        return 0.0, full_scale
    return lowest, highest


def _check_fits_in_memory(sources: Sequence[ImageSource], shape: Shape) -> None:
    advice = f"{len(sources):,} images of {shape[1]} by {shape[2]} pixels; lower data.image_size"
    check_memory(BYTES_PER_ENTRY * len(sources) * int(np.prod(shape)), CPU, advice)


def read_images(sources: Sequence[ImageSource], shape: Shape, deep_range: PixelRange | None = None) -> Pixels:
    """Read the images into one array of that ``shape``: bytes, or floats if any image has more than 8 bits.

    All such deep images share one scale, which is ``deep_range`` or else is chosen from their values.
    """
    _check_fits_in_memory(sources, shape)
    images, deep_images = np.zeros((len(sources), *shape), np.uint8), {}

    def read(index: int, image: Image.Image) -> PixelRange | None:
        """Store one image in ``images`` or in ``deep_images``. Of a deep image, return the lowest and highest value."""
        if (values := _deep_values(image)) is None:
            images[index] = _as_bytes(image, shape)
            return None
        deep_images[index] = _resized_channels(values, shape)
        return float(values.min()), float(values.max())

    extremes = [extreme for extreme in _map_images(sources, read) if extreme is not None]
    if not deep_images:
        return Pixels(images, None)
    low, high = deep_range or choose_pixel_range(float(np.min(extremes)), float(np.max(extremes)))
    scaled = images / np.float32(255)
    for index, values in deep_images.items():
        scaled[index] = (values - low) / (high - low)
    return Pixels(scaled, (low, high))


def read_new_images(sources: Sequence[ImageSource], shape: Shape, deep_range: PixelRange | None) -> np.ndarray:
    """Read new images on the scale of the training images, which had 8 bits if there is no ``deep_range``."""
    if deep_range is not None:
        return read_images(sources, shape, deep_range).values
    _check_fits_in_memory(sources, shape)
    modes_and_pixels = _map_images(sources, lambda _, image: (image.mode, _as_bytes(image, shape)))
    if any(_is_deep_grey(mode) for mode, _ in modes_and_pixels):
        warnings.warn(
            "the training images had 8 bits, but some of the new ones have more. White was taken to be 65535 for "
            "integer pixels, and 255 for floating-point ones. If that is wrong, convert the images to 8 bits first",
            stacklevel=2,
        )
    return np.stack([pixels for _, pixels in modes_and_pixels])


def deep_range_of(files: Sequence[Path]) -> PixelRange | None:
    """Return the pixel values that become 0 and 1 in all the deep images among the files, or ``None`` if none is deep.

    Only the deep images are decoded.
    """

    def extremes(_: int, image: Image.Image) -> PixelRange | None:
        values = _deep_values(image)
        return None if values is None else (float(values.min()), float(values.max()))

    found = [extreme for extreme in _map_images(files, extremes) if extreme is not None]
    return choose_pixel_range(float(np.min(found)), float(np.max(found))) if found else None


def images_on_disk(files: Sequence[Path], shape: Shape, deep_range: PixelRange | None) -> OnDisk:
    """Return the image files as an array that is decoded on demand: of bytes, or with a ``deep_range`` of floats."""

    def read(positions: np.ndarray) -> np.ndarray:
        values = read_new_images([files[position] for position in positions], shape, deep_range)
        # If only 8-bit files were read, they come as bytes, and must be put on the scale of the deep ones.
        return values / np.float32(255) if deep_range is not None and values.dtype == np.uint8 else values

    return OnDisk(read, (len(files), *shape), np.dtype(np.uint8 if deep_range is None else np.float32), files)
