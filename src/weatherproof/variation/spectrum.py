"""Transfer of the mean colour and the power spectrum of a random target-domain image.

A relative of Fourier domain adaptation (Yang and Soatto 2020) that transfers one amplitude for each
band of frequencies. Haze, darkness, colour casts, blur and low resolution all show in those.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from weatherproof.data.tensors import hash_images
from weatherproof.variation.base import Variation

if TYPE_CHECKING:
    from weatherproof.variation.fitted.context import FitContext

PROFILE_COUNT = 512  # site images whose statistics are stored
BAND_COUNT = 20  # half octaves, which cover images of up to 512 pixels
MAX_GAIN = 1.5  # more would amplify noise and compression artefacts
STRENGTH_RANGE, BRIGHTNESS_RANGE = 0.25, 0.1  # relative changes at z = 1
# An orthonormal basis of luminance and two opponent colours.
COLOUR_BASIS = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))


class Decomposition(NamedTuple):
    means: Tensor  # (batch, 3, 1)
    amplitudes: Tensor  # (batch, 3, BAND_COUNT)
    coefficients: Tensor  # (batch, 3, height, width)
    band_indices: Tensor  # (height, width)


def make_dct_matrix(length: int, like: Tensor) -> Tensor:
    """Return the orthonormal (frequency, position) DCT-II, in the dtype and device of `like`."""
    indices = torch.arange(length, dtype=torch.float64, device=like.device)
    cosines = torch.cos(torch.pi / length * indices[:, None] * (indices + 0.5))
    return F.normalize(cosines).to(like)


def decompose_images(images: Tensor) -> Decomposition:
    """Take the DCT of (batch, 3, height, width) images, to which their borders add no edges.

    An amplitude is the norm of a band in the unnormalised `rfft2` of the image mirrored on both
    axes, which is the scale of stored profiles.
    """
    channels = torch.einsum("dc,bchw->bdhw", COLOUR_BASIS.to(images), images)
    means, (height, width) = channels.mean((2, 3), keepdim=True), images.shape[2:]
    vertical_dct, horizontal_dct = (make_dct_matrix(side, images) for side in (height, width))
    coefficients = vertical_dct @ ((channels - means) @ horizontal_dct.T)
    vertical, horizontal = (torch.arange(x, device=images.device) for x in (height, width))
    squared_radii = vertical[:, None].square() + horizontal.square()
    band_indices = squared_radii.clamp(min=1).log2().long().clamp(max=BAND_COUNT - 1)
    power = coefficients.square() * (8 * height * width * (1 + (horizontal == 0)))
    band_power = power.flatten(2) @ F.one_hot(band_indices.flatten(), BAND_COUNT).to(power)
    return Decomposition(means[..., 0], band_power.sqrt(), coefficients, band_indices)


class Spectrum(Variation):
    """Its noise is one stored profile for each image. z sets the strength and the brightness."""

    z_size = 2
    compiles = False  # mostly matrix products
    expected_batch_count = 1
    description = "Each image takes the mean colour and the power spectrum of a random site image."
    profiles: Tensor  # (PROFILE_COUNT, 3, 1 + BAND_COUNT): a mean, then the bands' amplitudes

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("profiles", torch.ones(PROFILE_COUNT, 3, 1 + BAND_COUNT))

    def fit(self, context: "FitContext") -> None:
        """Fill each slot by min-hashing, so that adding 10% more site images, or labelling some,
        changes at most about 10% of the generated images. The others' features are reused."""
        site, seed = context.site, torch.initial_seed()
        lowest, indices = np.full(PROFILE_COUNT, np.inf), np.zeros(PROFILE_COUNT, int)
        for start in range(0, len(site), 64):
            digests = hash_images(site[start : start + 64]).tolist()
            for index, digest in enumerate(digests, start):
                ranks = np.random.default_rng([seed, digest % 2**64]).random(PROFILE_COUNT)
                indices[ranks < lowest], lowest = index, np.minimum(lowest, ranks)
        for index in np.unique(indices).tolist():  # singly, so that no rounding depends on a batch
            means, amplitudes, *_ = decompose_images(site[index : index + 1])
            self.profiles[np.flatnonzero(indices == index)] = torch.cat([means, amplitudes], 2)

    def noise(self, code: Tensor) -> Tensor:
        return self.profiles[torch.randint(PROFILE_COUNT, [len(code)], device=code.device)]

    def decode(self, code: Tensor, z: Tensor, noise: Tensor) -> Tensor:
        with torch.autocast(code.device.type, enabled=False):
            source = decompose_images(code)
            vertical_dct, horizontal_dct = (make_dct_matrix(side, code) for side in code.shape[2:])
            strength, brightness = z[:, :, None, None].unbind(1)
            gains = (noise[..., 1:] / (source.amplitudes + 1e-3)).clamp(1e-4, MAX_GAIN)
            gains = gains ** (1 + STRENGTH_RANGE * strength)
            filtered = source.coefficients * gains[:, :, source.band_indices]
            means = noise[..., :1] * (1 + BRIGHTNESS_RANGE * brightness)
            channels = vertical_dct.T @ (filtered @ horizontal_dct) + means[..., None]
            return torch.einsum("dc,bdhw->bchw", COLOUR_BASIS.to(code), channels).clamp(0, 1)
