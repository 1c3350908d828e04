"""Converting an image to sRGB through its embedded ICC profile."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

SRGB_TOLERANCE = 2  # a profile that changes no 8-bit value by more than this is a variant of sRGB
_PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}

Transform = ImageCms.ImageCmsTransform


def get_srgb_transform(image: Image.Image) -> Transform | None:
    """Return the transform for an image's profile, or None if it is absent, invalid or sRGB.

    Only the header of `image` is read.
    """
    profile = image.info.get("icc_profile")
    if not (profile and isinstance(profile, bytes)):
        return None
    if image.mode == "CMYK":
        return _build_transform(profile, "CMYK")
    return _build_transform(profile, "L" if Image.getmodebase(image.mode) == "L" else "RGB")


def convert_to_srgb(image: Image.Image, transform: Transform | None) -> Image.Image:
    """Return an 8-bit image in mode RGB, with any transparency composited on white."""
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    mode = transform.input_mode if transform else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    image = transform.apply(image) if transform else image
    if alpha is None:
        return image
    image.putalpha(alpha)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


@lru_cache(32)
def _build_transform(profile_bytes: bytes, mode: str) -> Transform | None:
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(profile_bytes))
        if _PROFILE_MODES.get(profile.profile.xcolor_space) != mode:
            return None
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):  # viewers ignore an invalid profile too
        return None
    grid = [*product(range(0, 256, 51 if mode == "CMYK" else 17), repeat=len(mode))]
    probe = Image.frombytes(mode, (len(grid), 1), np.array(grid, np.uint8).tobytes())
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).max() > SRGB_TOLERANCE else None
