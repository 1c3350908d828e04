"""Standard data augmentations, sampled per image and vectorised over the batch."""

import math
from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_ASPECT_RATIO = 4 / 3
MAX_ROTATION_DEGREES = 15
MAX_JITTER = 0.3  # of brightness, contrast and saturation. Hue may determine the label


def augment_images(images: Tensor, kinds: Collection[str], min_area: float = 0.5) -> Tensor:
    """Augment (batch, 3, height, width) `images`. A crop keeps at least a `min_area` fraction."""
    with torch.autocast(images.device.type, enabled=False):
        if {"crop", "rotate", "flip"} & {*kinds}:
            images = _apply_affine_transform(images, kinds, min_area)
        return _apply_colour_jitter(images) if "colour" in kinds else images


def _apply_affine_transform(images: Tensor, kinds: Collection[str], min_area: float) -> Tensor:
    area, aspect, shift_x, shift_y, rotation, flip_sign = (
        2 * images.new_empty(6, len(images)).uniform_() - 1
    )
    scale = (1 - (1 - min_area) * area.abs() * ("crop" in kinds)).sqrt()
    aspect = MAX_ASPECT_RATIO ** (aspect / 2 * ("crop" in kinds))
    width, height = (scale * aspect).clamp(max=1), (scale / aspect).clamp(max=1)
    shift_x, shift_y = shift_x * (1 - width), shift_y * (1 - height)
    angle = rotation * math.radians(MAX_ROTATION_DEGREES) * ("rotate" in kinds)
    width = width.copysign(flip_sign) if "flip" in kinds else width
    rows = [
        width * angle.cos(),
        -height * angle.sin(),
        shift_x,
        width * angle.sin(),
        height * angle.cos(),
        shift_y,
    ]
    grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), [*images.shape], align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _apply_colour_jitter(images: Tensor) -> Tensor:
    factors = images.new_empty(3, len(images), 1, 1, 1).uniform_(1 - MAX_JITTER, 1 + MAX_JITTER)
    brightness, contrast, saturation = factors
    grey = images.mean(1, keepdim=True)
    mean_grey = grey.mean((2, 3), keepdim=True)
    tone = brightness * (mean_grey + contrast * ((1 - saturation) * grey - mean_grey))
    return torch.addcmul(tone, brightness * contrast * saturation, images).clamp_(0, 1)
