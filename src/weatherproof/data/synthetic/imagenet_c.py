"""Synthetic versions of ImageNet-C's corruption types, from `imagecorruptions-imaug`.

They differ from ImageNet-C in the motion blur, the elastic warp, and the lack of a final JPEG step.
"""

import zlib
from dataclasses import replace

import numpy as np

from weatherproof.data.image_set import ImageSet
from weatherproof.data.pixels import LazyImages
from weatherproof.errors import UserError
from weatherproof.schema.conditions import Condition

_TAKES_SEED_ARGUMENT = ("impulse-noise", "glass-blur")


def apply_corruption(clean: ImageSet, condition: Condition) -> ImageSet:
    """Return `clean` under `condition`. Each image is seeded by its name, not by its index."""
    try:
        from imagecorruptions import corrupt as corrupt_image
    except ImportError as error:
        install_command = "pip install --force-reinstall --no-deps opencv-python-headless"
        raise UserError(
            f"Cannot import imagecorruptions: {error}. If libGL is missing, run: {install_command}"
        ) from error

    def read_image(row: int) -> np.ndarray:
        np.random.seed(seed := zlib.crc32(f"{condition} {clean.names[row]}".encode()))
        seed_argument = {"seed": seed} if condition.corruption in _TAKES_SEED_ARGUMENT else {}
        name = condition.corruption.replace("-", "_")
        return np.asarray(
            corrupt_image(clean.images[row], condition.severity, name, **seed_argument)
        )

    return replace(clean, images=LazyImages(len(clean), clean.images.shape[1:], read_image))
