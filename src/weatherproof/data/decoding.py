"""Decoding image files to upright sRGB pixels."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin
from pillow_heif import register_heif_opener

from weatherproof.data.bit_depth import (
    get_declared_range,
    is_deep_colour,
    is_deep_grey,
    measure_bit_depth,
    scale_to_8_bits,
    select_low_bytes,
)
from weatherproof.data.colour import convert_to_srgb, get_srgb_transform
from weatherproof.errors import UserError
from weatherproof.schema.framing import MAX_PIXEL_COUNT, Framing

# Smaller JPEGs are decoded at full size, so that a benchmark's pixels equal torchvision's.
DRAFT_PIXELS = 2**20
DRAFT_MARGIN = 1.4  # ratio of the draft size to the target size, so that resizing antialiases

Image.preinit()  # register the common formats first, so that they are tried first
register_heif_opener()
Image.init()
# Pillow identifies these formats, but cannot decode them or needs an external program.
_UNSUPPORTED_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")
FORMATS = [name for name in Image.ID if name not in _UNSUPPORTED_FORMATS]
# A file with one of these suffixes must decode. The JPEG plugin also opens MPO.
SUFFIXES = tuple(suffix for suffix, name in Image.EXTENSION.items() if name in (*FORMATS, "MPO"))

PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors leave megabytes of XMP
# Pillow warns above its limit and raises above twice that. This module enforces its own limit.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(
    Image.MAX_IMAGE_PIXELS, MAX_PIXEL_COUNT // 2
)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


@contextmanager
def open_image(file: IO[bytes], name: str) -> Iterator[Image.Image]:
    """Open an image lazily. Errors, also in the block, become a UserError that names `name`."""
    try:
        image = Image.open(file, formats=FORMATS)
        if image.width * image.height > MAX_PIXEL_COUNT:
            raise Image.DecompressionBombError
        yield image
    except Image.DecompressionBombError as error:
        raise UserError(
            f"{name} has more than {MAX_PIXEL_COUNT:,} pixels. Scale it down."
        ) from error
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{name} is damaged or is not an image that Pillow reads.") from error
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Pillow's plugins raise many exception types
        raise UserError(f"{name} is damaged or is not an image: {error}") from error


def decode_image(content: bytes, name: str, framing: Framing | None = None) -> np.ndarray:
    """Return an upright (height, width, 3) array of uint8 in sRGB. `name` is for error messages."""
    bit_depth = framing.bit_depth if framing else None
    with open_image(io.BytesIO(content), name) as image:
        if framing and _uses_draft_mode(image):
            width, height = (
                int(DRAFT_MARGIN * side) for side in framing.get_resized_size(*image.size)
            )
            image.draft(None, (width, height))
        transform = get_srgb_transform(image)
        if is_deep_grey(image) or (bit_depth and is_deep_colour(image)):
            samples, declared_range, alpha = _read_samples(image, content)
            image = Image.fromarray(scale_to_8_bits(samples, declared_range, bit_depth, name))
            if alpha is not None and bit_depth:  # opaque may be 65535 or the maximum of bit_depth
                alpha = alpha.clip(0, 2**bit_depth - 1)
                image.putalpha(Image.fromarray(scale_to_8_bits(alpha, None, bit_depth, name)))
        else:
            _load_upright(image)
        image = convert_to_srgb(image, transform)
        return np.asarray(framing.apply(image) if framing else image)


def read_bit_depth(content: bytes, name: str) -> int:
    """Return the number of bits that an image with deep samples uses; see `measure_bit_depth`."""
    with open_image(io.BytesIO(content), name) as image:
        samples, declared_range, _ = _read_samples(image, content)
        return measure_bit_depth(samples, declared_range)


def needs_no_conversion(image: Image.Image) -> bool:
    """Whether `Image.convert` alone gives its pixels, after scaling 16 bits to 8."""
    has_nonstandard_range = is_deep_grey(image) and get_declared_range(image) != (0, 65535)
    return not (image.has_transparency_data or has_nonstandard_range or _uses_draft_mode(image))


def estimate_decoding_megabytes(image: Image.Image) -> int:
    """Estimate from its header the peak memory that decoding an image takes."""
    is_deep = is_deep_grey(image) or is_deep_colour(image)
    bytes_per_pixel = 6 if _uses_draft_mode(image) else 48 if is_deep else 16
    return image.width * image.height * bytes_per_pixel // 10**6


def _uses_draft_mode(image: Image.Image) -> bool:
    return image.format in ("JPEG", "MPO") and image.width * image.height > DRAFT_PIXELS


def _load_upright(image: Image.Image) -> None:
    image.load()
    with suppress(Exception):  # image viewers also ignore invalid EXIF data
        ImageOps.exif_transpose(image, in_place=True)


def _read_samples(
    image: Image.Image, content: bytes
) -> tuple[np.ndarray, tuple[int, int] | None, np.ndarray | None]:
    """Load an image with deep samples. Return them, their declared range, and any alpha."""
    _load_upright(image)
    if is_deep_grey(image):
        return np.nan_to_num(np.asarray(image)), get_declared_range(image), None
    low_bytes = Image.open(io.BytesIO(content), formats=FORMATS)
    select_low_bytes(low_bytes)
    _load_upright(low_bytes)
    samples = np.asarray(image, np.uint16) << 8 | np.asarray(low_bytes)
    return samples[..., :3], (0, 65535), samples[..., 3] if image.mode == "RGBA" else None
