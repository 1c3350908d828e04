"""JPEG compression of a batch on any device, with a quality for each image."""

import io
import math
from functools import cache

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from weatherproof.variation.fitted.signals import apply_straight_through

TO_YCBCR = [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]


@cache
def _get_constants(device: torch.device) -> tuple[Tensor, ...]:
    """Return the colour matrix and its inverse, the block's DCT, and the standard's two tables."""
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG", quality=50)
    tables = torch.tensor(list(Image.open(file).quantization.values()))  # type: ignore[attr-defined]
    steps = torch.arange(8)
    cosines = (math.pi / 8 * steps[:, None] * (steps + 0.5)).cos() / 2
    cosines[0] /= 2**0.5
    colours = torch.tensor(TO_YCBCR)
    constants = (colours, colours.inverse(), torch.kron(cosines, cosines), *tables.float())
    return tuple(constant.to(device) for constant in constants)


def apply_jpeg(images: Tensor, quality: Tensor) -> Tensor:
    """Compress with 4:2:0 chroma subsampling. The gradient is straight-through."""

    def compress_planes(planes: Tensor, table: Tensor) -> Tensor:
        step = ((table * scale + 50) / 100).floor().clamp(1, 255)[:, :, None]
        blocks = F.pixel_unshuffle(planes, 8).unflatten(1, (-1, 64))
        coefficients = dct @ blocks.flatten(3)
        reconstructed = dct.T @ ((coefficients / step[:, None]).round() * step[:, None])
        return F.pixel_shuffle(reconstructed.view_as(blocks).flatten(1, 2), 8)

    colours, inverse, dct, luma, chroma = _get_constants(images.device)
    height, width = images.shape[2:]
    with torch.no_grad():
        quality = quality.view(-1, 1).round()
        scale = torch.where(quality < 50, 5000 // quality, 200 - 2 * quality)
        padded = 255 * F.pad(images, [0, -width % 16, 0, -height % 16], "replicate") - 128
        planes = (colours @ padded.flatten(2)).view_as(padded)
        colour = compress_planes(F.avg_pool2d(planes[:, 1:], 2), chroma)
        colour = F.interpolate(colour, scale_factor=2, mode="bilinear")
        planes = torch.cat([compress_planes(planes[:, :1], luma), colour], 1)
        decoded = ((inverse @ planes.flatten(2)).view_as(padded) + 128) / 255
    return apply_straight_through(decoded[..., :height, :width], images)
