"""The signal processing that `chain` and `filter` are built from. All of it is differentiable."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F


def apply_straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return `value`, with the gradient of `surrogate`."""
    return surrogate + (value - surrogate).detach()


def rotate_noise(noise: Tensor, z: Tensor) -> Tensor:
    """Rotate each image's white Gaussian noise by an angle of `z` times 90 degrees.

    Rotation preserves the distribution. So z moves flakes, clouds and grain, and even at its
    extremes gives only samples that random noise could give.
    """
    flat, angle = noise.flatten(1), math.pi / 2 * z[:, None]
    half = flat.shape[1] // 2
    first, second, remainder = flat.split([half, half, flat.shape[1] % 2], 1)
    cos, sin = angle.cos(), angle.sin()
    return torch.cat(
        [cos * first + sin * second, cos * second - sin * first, remainder], 1
    ).view_as(noise)


def convolve_by_fft(images: Tensor, kernels: Tensor, padding_mode: str = "replicate") -> Tensor:
    """Convolve with square kernels of an odd side, which broadcast against the images.

    With a kernel of its own for each image, the Fourier transform is the fastest way.
    """
    radius, (height, width) = kernels.shape[-1] // 2, images.shape[-2:]
    padded = F.pad(images.flatten(0, -3), [radius] * 4, padding_mode).unflatten(
        0, images.shape[:-2]
    )
    size = [-(-side // 8) * 8 for side in padded.shape[-2:]]
    spectrum = torch.fft.rfft2(padded, size) * torch.fft.rfft2(kernels, size)
    full_output = torch.fft.irfft2(spectrum, size)
    return full_output[..., 2 * radius : 2 * radius + height, 2 * radius : 2 * radius + width]


def compute_frequencies(images: Tensor) -> Tensor:
    """Return the cycles per pixel of each term of the images' real Fourier transform."""
    vertical = torch.fft.fftfreq(images.shape[2], device=images.device)
    return torch.hypot(vertical[:, None], torch.fft.rfftfreq(images.shape[3], device=images.device))


def shape_spectrum(noise: Tensor, amplitudes: Tensor) -> Tensor:
    """Give white noise these amplitudes at its `compute_frequencies`, mean 0 and deviation 1."""
    spectrum = torch.fft.rfft2(noise) * (amplitudes * (compute_frequencies(noise) > 0))
    field = torch.fft.irfft2(spectrum, noise.shape[2:])
    return field * (field.square().mean((2, 3), keepdim=True) + 1e-12).rsqrt()


def smooth_noise(noise: Tensor, sigma: Tensor) -> Tensor:
    return shape_spectrum(
        noise, (-2 * (math.pi * sigma * compute_frequencies(noise)).square()).exp()
    )


def make_fractal_noise(noise: Tensor, slope: Tensor) -> Tensor:
    return shape_spectrum(
        noise, (noise.shape[3] * compute_frequencies(noise)).clamp(min=1) ** -slope
    )


def displace_pixels(images: Tensor, shifts: Tensor) -> Tensor:
    """Sample each pixel at an offset of `shifts`: (batch, 2, height, width) pixels, x then y."""
    height, width = images.shape[2:]
    horizontal, vertical = (
        torch.arange(side, device=images.device) + 0.5 for side in (width, height)
    )
    grid = torch.stack(
        [(horizontal + shifts[:, 0]) / width, (vertical[:, None] + shifts[:, 1]) / height], 3
    )
    return F.grid_sample(images, 2 * grid - 1, padding_mode="reflection", align_corners=False)
