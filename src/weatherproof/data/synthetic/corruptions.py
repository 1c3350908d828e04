"""Synthetic versions of CURE-TSR's twelve corruption types.

Each function takes an RGB image, a strength from 0.2 (severity 1) to 1 (severity 5) and a random
generator. Lengths are fractions of the image width, so the effect is independent of resolution.
"""

import io
import zlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter
from PIL.Image import Image as PilImage
from scipy import ndimage

from weatherproof.data.image_set import ImageSet
from weatherproof.data.pixels import LazyImages, load_if_small
from weatherproof.schema.conditions import CURE_TSR, Condition

MASK_SIZE = 96  # masks are rendered at this size and resized, which antialiases them


def apply_decolorization(image: PilImage, strength: float, rng: Generator) -> PilImage:
    grey = ImageEnhance.Color(image).enhance(1 - strength)
    return ImageEnhance.Contrast(grey).enhance(1 - 0.76 * strength)


def apply_lens_blur(image: PilImage, strength: float, rng: Generator) -> PilImage:
    radius = image.width * (0.015 + 0.085 * strength) * rng.uniform(0.9, 1.1)
    offsets = np.arange(-np.ceil(radius), np.ceil(radius) + 1)
    disc = np.clip(radius + 0.5 - np.hypot(*np.meshgrid(offsets, offsets)), 0, 1)[..., None]
    return _convert_to_image(
        ndimage.convolve(np.asarray(image, float), disc / disc.sum(), mode="nearest")
    )


def apply_codec_error(image: PilImage, strength: float, rng: Generator) -> PilImage:
    shifted, side = image.copy(), image.width
    for top in rng.integers(0, side, round(5 * strength)).tolist():
        band = image.crop((0, top, side, min(side, top + side // 8)))
        shifted.paste(ImageChops.offset(band, round(rng.normal(0, 0.08 * side)), 0), (0, top))
    stream = io.BytesIO()
    shifted.save(stream, "JPEG", quality=round(50 - 36 * strength))
    return Image.open(stream).convert("RGB")


def apply_darkening(image: PilImage, strength: float, rng: Generator) -> PilImage:
    return ImageEnhance.Brightness(image).enhance(0.13**strength * rng.uniform(0.85, 1.15))


def apply_dirty_lens(image: PilImage, strength: float, rng: Generator) -> PilImage:
    mask = Image.new("L", (MASK_SIZE, MASK_SIZE))
    for _ in range(round(14 * strength)):
        centre, radius = rng.uniform(0, MASK_SIZE, 2).tolist(), rng.uniform(5, 15)
        ImageDraw.Draw(mask).circle(centre, radius, fill=int(rng.integers(120, 230)))
    dirt = np.array([95, 75, 50]) * rng.uniform(0.6, 1.3)
    return _blend_colour(image, dirt, mask.filter(ImageFilter.GaussianBlur(2.5)))


def apply_exposure(image: PilImage, strength: float, rng: Generator) -> PilImage:
    return ImageEnhance.Brightness(image).enhance(5**strength * rng.uniform(0.85, 1.15))


def apply_gaussian_blur(image: PilImage, strength: float, rng: Generator) -> PilImage:
    radius = image.width * (0.008 + 0.05 * strength) * rng.uniform(0.9, 1.1)
    return image.filter(ImageFilter.GaussianBlur(radius))


def apply_noise(image: PilImage, strength: float, rng: Generator) -> PilImage:
    pixels = np.asarray(image)
    return _convert_to_image(pixels + rng.normal(0, 36 * strength, pixels.shape))


def apply_rain(image: PilImage, strength: float, rng: Generator) -> PilImage:
    mask, slant = Image.new("L", (MASK_SIZE, MASK_SIZE)), rng.uniform(-0.4, 0.4)
    for _ in range(round(36 * strength)):
        x, y, length = *rng.uniform(-10, MASK_SIZE, 2), rng.uniform(12, 30)
        streak = (x, y, x + slant * length, y + length)
        ImageDraw.Draw(mask).line(streak, fill=int(rng.integers(50, 130)))
    blurred = image.filter(ImageFilter.GaussianBlur(0.015 * strength * image.width))
    overcast = _blend_colour(blurred, np.array([95, 105, 120]), _make_uniform_mask(0.5 * strength))
    return _blend_colour(overcast, np.array([205, 215, 230]), mask)


def apply_shadow(image: PilImage, strength: float, rng: Generator) -> PilImage:
    mask, period = Image.new("L", (2 * MASK_SIZE, 2 * MASK_SIZE)), rng.uniform(28, 48)
    for top in np.arange(-rng.uniform(0, period), 2 * MASK_SIZE, period):
        bar = (0, top, 2 * MASK_SIZE, top + period / 2)
        ImageDraw.Draw(mask).rectangle(bar, fill=round(172 * strength))
    rotated = mask.rotate(rng.uniform(0, 180)).crop(
        (MASK_SIZE / 2, MASK_SIZE / 2, 1.5 * MASK_SIZE, 1.5 * MASK_SIZE)
    )
    return _blend_colour(image, np.zeros(3), rotated.filter(ImageFilter.GaussianBlur(1.5)))


def apply_snow(image: PilImage, strength: float, rng: Generator) -> PilImage:
    mask = Image.new("L", (MASK_SIZE, MASK_SIZE))
    for _ in range(round(45 * strength)):
        centre, radius = rng.uniform(0, MASK_SIZE, 2).tolist(), rng.uniform(0.8, 2.4)
        ImageDraw.Draw(mask).circle(centre, radius, fill=int(rng.integers(120, 255)))
    white = np.array([245, 248, 255])
    whitened = _blend_colour(
        image, white, _make_uniform_mask(0.2 * strength * rng.uniform(0.7, 1.3))
    )
    return _blend_colour(whitened, white, mask.filter(ImageFilter.GaussianBlur(0.7)))


def apply_haze(image: PilImage, strength: float, rng: Generator) -> PilImage:
    depth = _convert_to_image(255 * 0.66 * strength * rng.uniform(0.9, 1.1, (3, 3)))
    return _blend_colour(image, np.array([200, 203, 208]) * rng.uniform(0.85, 1.1), depth)


_FUNCTIONS: list[Callable[[PilImage, float, Generator], PilImage]] = [
    *(
        apply_decolorization,
        apply_lens_blur,
        apply_codec_error,
        apply_darkening,
        apply_dirty_lens,
        apply_exposure,
    ),
    *(apply_gaussian_blur, apply_noise, apply_rain, apply_shadow, apply_snow, apply_haze),
]
CORRUPTION_FUNCTIONS = dict(zip(CURE_TSR, _FUNCTIONS, strict=True))


def apply_corruption(clean: ImageSet, condition: Condition) -> ImageSet:
    """Return `clean` under the corruption of `condition`, which also seeds the RNG."""
    corruption_function = CORRUPTION_FUNCTIONS[condition.corruption]
    strength = condition.severity / 5
    rng = np.random.default_rng(zlib.crc32(str(condition).encode()))

    def read_image(row: int) -> np.ndarray:  # rows share the RNG: read them in order
        return np.asarray(corruption_function(Image.fromarray(clean.images[row]), strength, rng))

    return replace(
        clean, images=load_if_small(LazyImages(len(clean), clean.images.shape[1:], read_image))
    )


def _blend_colour(image: PilImage, colour: np.ndarray, opacity: PilImage) -> PilImage:
    layer = Image.new("RGB", image.size, tuple(colour.astype(int).tolist()))
    return Image.composite(layer, image, opacity.resize(image.size, Image.Resampling.BILINEAR))


def _make_uniform_mask(opacity: float) -> PilImage:
    return Image.new("L", (1, 1), round(255 * opacity))


def _convert_to_image(pixels: np.ndarray) -> PilImage:
    return Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))
