"""Scaling samples of more than 8 bits to 8 bits."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

from weatherproof.errors import UserError

FULL_DEPTH = 16
SENSOR_DEPTHS = (8, 10, 12, 14, FULL_DEPTH)
WHITE_IS_ZERO = 0  # one of a TIFF's photometric interpretations
OVERSHOOT = 1.25  # tolerated in floats, relative to the value of white


class DepthEvidence(NamedTuple):
    """What one set's files show about the number of bits that their 16-bit samples use."""

    bit_depth: int = 0  # the smallest of SENSOR_DEPTHS that holds every sample; 0 if there are none
    has_8_bit_images: bool = False


def is_deep_grey(image: Image.Image) -> bool:
    """Whether it is grey of more than 8 bits, which `convert` would clip."""
    return image.mode == "F" or image.mode.startswith("I")


def is_deep_colour(image: Image.Image) -> bool:
    """Whether an unloaded image has 16-bit colour samples, of which Pillow loads the high byte."""
    raw_modes = [_get_raw_mode(tile.args) for tile in getattr(image, "tile", ())]
    return bool(raw_modes) and all(re.fullmatch("[RGBAX]+;16[BLN]", mode) for mode in raw_modes)


def select_low_bytes(image: Image.Image) -> None:
    """Make an unloaded deep colour image load its low bytes, by swapping the byte order."""
    tiles = vars(image)["tile"]
    for index, tile in enumerate(tiles):
        raw_mode = _get_raw_mode(tile.args)
        swapped = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
        arguments = swapped if isinstance(tile.args, str) else (swapped, *tile.args[1:])
        tiles[index] = tile._replace(args=arguments)


def get_declared_range(image: Image.Image) -> tuple[int, int] | None:
    """Return the values of black and of white in a deep grey image, if its format gives them."""
    if image.mode in ("F", "I") and (image.mode, image.format) != ("I", "PPM"):
        return None
    tags = getattr(image, "tag_v2", {})
    white = 2 ** tags.get(BITSPERSAMPLE, (16,))[0] - 1
    return (white, 0) if tags.get(PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO else (0, white)


def measure_bit_depth(samples: np.ndarray, declared_range: tuple[int, int] | None) -> int:
    """Return the smallest of SENSOR_DEPTHS that holds `samples`, or 0 if they are no evidence."""
    peak = samples.max() / (OVERSHOOT if samples.dtype.kind == "f" else 1)
    if declared_range not in (None, (0, 65535)) or peak <= (0 if declared_range else 255):
        return 0
    return next((depth for depth in SENSOR_DEPTHS if peak < 2**depth), FULL_DEPTH)


def infer_bit_depth(evidence: Mapping[str, DepthEvidence]) -> int:
    """Return one bit depth for a dataset, given the evidence of each set by its name.

    A depth per image would brighten dark images. Ambiguous evidence raises UserError.
    """
    depths = {name: item.bit_depth for name, item in evidence.items() if item.bit_depth}
    if not depths:
        return FULL_DEPTH
    lowest, bit_depth = min(depths, key=depths.__getitem__), max(depths.values())
    is_mixed = all(evidence[name].has_8_bit_images for name in depths)
    if bit_depth - depths[lowest] > 2 or (is_mixed and bit_depth < FULL_DEPTH):
        raise UserError(
            f"dataset.bit_depth: the 16-bit images of {lowest} use only {depths[lowest]} bits, "
            f"unlike other images of the dataset. Set it to {depths[lowest]} if all 16-bit files "
            f"hold {depths[lowest]}-bit data, or to {FULL_DEPTH if is_mixed else bit_depth} if "
            "these images are merely dark."
        )
    return bit_depth


def scale_to_8_bits(
    samples: np.ndarray, declared_range: tuple[int, int] | None, bit_depth: int | None, name: str
) -> np.ndarray:
    """Return `samples` as uint8. `bit_depth` is the number of bits in use, if fewer than 16."""
    is_float, peak = samples.dtype.kind == "f", samples.max()
    if bit_depth and declared_range in (None, (0, 65535)) and not (is_float and peak <= OVERSHOOT):
        black, white = 0, 2**bit_depth - 1
        if peak > white * (OVERSHOOT if is_float else 1):
            raise UserError(
                f"{name} has values up to {peak:g}, but dataset.bit_depth is {bit_depth}, so the "
                f"maximum is {white}."
            )
        _check_minimum(samples, white, name)
    else:
        black, white = declared_range or (0, _infer_white(samples, name))
    scaled = 255 * (samples.astype(np.float32) - black) / (white - black)
    return np.asarray(scaled.round().clip(0, 255), np.uint8)


def _infer_white(samples: np.ndarray, name: str) -> int:
    """Floats and signed integers have whichever range their writer had."""
    peak = samples.max()
    whites = (1, 255, 65535) if samples.dtype.kind == "f" else (255, 65535, 2**31)
    white = next((value for value in whites if peak <= OVERSHOOT * value), whites[-1])
    if peak > OVERSHOOT * white or (white != whites[0] and peak < white / 32):
        raise _make_range_error(samples, name)
    _check_minimum(samples, white, name)
    return white


def _check_minimum(samples: np.ndarray, white: int, name: str) -> None:
    if samples.min() < (1 - OVERSHOOT) * white:
        raise _make_range_error(samples, name)


def _make_range_error(samples: np.ndarray, name: str) -> UserError:
    return UserError(
        f"{name} has values from {samples.min():g} to {samples.max():g}, so the values of black "
        "and white are ambiguous. Save it with 8 or 16 bits, unsigned."
    )


def _get_raw_mode(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)
