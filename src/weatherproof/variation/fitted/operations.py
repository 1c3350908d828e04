"""The differentiable image operations of a chain.

Each takes images, then its white Gaussian noise if it has any, then one (batch, 1, 1, 1) tensor for
each of its parameters. Each returns images of the same shape.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from weatherproof.variation.fitted.signals import (
    apply_straight_through,
    convolve_by_fft,
    displace_pixels,
    make_fractal_noise,
    smooth_noise,
)

ZOOM_COUNT = 5
MAX_DILATION = 2  # pixels


def compute_length_scale(side: int) -> float:
    """Return the factor by which lengths scale from 32 pixels to `side`."""
    return max(1, side / 32) ** 0.5


def _get_kernel_offsets(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the vertical and horizontal offset of each kernel weight."""
    radius = min(round(12 * compute_length_scale(images.shape[3])), min(images.shape[2:]) - 1)
    steps = torch.arange(-radius, radius + 1.0, device=images.device)
    return steps[:, None], steps


def _apply_kernel(images: Tensor, weights: Tensor, padding_mode: str = "replicate") -> Tensor:
    return convolve_by_fft(images, weights / weights.sum((2, 3), keepdim=True), padding_mode)


def _build_line_kernel(images: Tensor, degrees: Tensor) -> tuple[Tensor, Tensor]:
    """Return how far along a line each weight lies, and the line itself, one pixel thick."""
    (offset_y, offset_x), angle = _get_kernel_offsets(images), degrees * (math.pi / 180)
    along = offset_x * angle.cos() - offset_y * angle.sin()
    return along, (-3 * (offset_x * angle.sin() + offset_y * angle.cos()).square()).exp()


def apply_gaussian_blur(images: Tensor, sigma: Tensor) -> Tensor:
    offset_y, offset_x = _get_kernel_offsets(images)
    return _apply_kernel(images, (-(offset_y**2 + offset_x**2) / (2 * sigma**2)).exp())


def apply_defocus(images: Tensor, radius: Tensor) -> Tensor:
    disc = torch.sigmoid(5 * (radius - torch.hypot(*_get_kernel_offsets(images))))
    return _apply_kernel(images, disc, "reflect")


def apply_motion_blur(images: Tensor, length: Tensor, degrees: Tensor) -> Tensor:
    along, line = _build_line_kernel(images, degrees)
    return _apply_kernel(images, line * torch.sigmoid(3 * (length / 2 - along.abs())))


def apply_trail(images: Tensor, length: Tensor, degrees: Tensor) -> Tensor:
    along, line = _build_line_kernel(images, degrees)
    fading = (-(along / length).square() / 2).exp() * torch.sigmoid(6 * along + 3)
    return _apply_kernel(images, line * fading)


def apply_zoom_blur(images: Tensor, percent: Tensor) -> Tensor:
    def build_zoom_matrix(side: int, factor: Tensor) -> Tensor:
        offsets = torch.arange(side, device=images.device) - (side - 1) / 2
        return (1 - (offsets[:, None] / factor - offsets).abs()).relu()

    total, (height, width) = images, images.shape[2:]
    for step in range(1, ZOOM_COUNT):
        factor = 1 + percent / 100 * step / (ZOOM_COUNT - 1)
        total = (
            total + build_zoom_matrix(height, factor) @ images @ build_zoom_matrix(width, factor).mT
        )
    return total / ZOOM_COUNT


def pixelate_images(images: Tensor, width_fraction: Tensor) -> Tensor:
    def build_averaging_matrix(side: int) -> Tensor:
        centres = (torch.arange(side, device=images.device) + 0.5) / side
        cells = (centres * (width_fraction[0, 0, 0] * side).round()).floor()
        same_cell = (cells[:, None] == cells).float()
        return same_cell / same_cell.sum(1, keepdim=True)

    return (
        build_averaging_matrix(images.shape[2]) @ images @ build_averaging_matrix(images.shape[3])
    )


def resample_images(images: Tensor, width_fraction: Tensor) -> Tensor:
    height, width = (round(float(width_fraction[0].detach()) * side) for side in images.shape[2:])
    downsampled = F.adaptive_avg_pool2d(images, (height, width))
    return F.interpolate(downsampled, images.shape[2:], mode="bilinear")


def warp_images(images: Tensor, noise: Tensor, pixels: Tensor, sigma: Tensor) -> Tensor:
    return displace_pixels(images, pixels * smooth_noise(noise, sigma))


def scatter_pixels(
    images: Tensor, noise: Tensor, pixels: Tensor, offset_x: Tensor, offset_y: Tensor
) -> Tensor:
    shifts = pixels * torch.erf(noise / 2**0.5) + torch.cat([offset_x, offset_y], 1)
    return displace_pixels(images, apply_straight_through(shifts.round(), shifts))


def add_colour_noise(images: Tensor, noise: Tensor, sigma: Tensor, power: Tensor) -> Tensor:
    return images + sigma * (2 * images + 0.004) ** power * noise


def add_grey_noise(images: Tensor, noise: Tensor, sigma: Tensor, size: Tensor) -> Tensor:
    return images + sigma * smooth_noise(noise, size)


def add_impulse_noise(images: Tensor, noise: Tensor, percent: Tensor) -> Tensor:
    margin = noise.abs() - 2**0.5 * torch.erfinv(1 - percent / 100)
    is_impulse = apply_straight_through((margin > 0).float(), torch.sigmoid(8 * margin))
    return torch.lerp(images, (noise > 0).float(), is_impulse)


def adjust_exposure(images: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
    return gain * images + offset


def adjust_gamma(images: Tensor, power: Tensor) -> Tensor:
    return (images + 0.002) ** power


def adjust_contrast(images: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(images.mean((2, 3), keepdim=True), images, factor)


def adjust_brightness(images: Tensor, amount: Tensor) -> Tensor:
    value = images.amax(1, keepdim=True) + 1e-3
    return (images + 1e-3) * ((value + amount).clamp(max=1) / value)


def adjust_saturation(images: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(images.mean(1, keepdim=True), images, factor)


def apply_colour_cast(images: Tensor, red: Tensor, blue: Tensor) -> Tensor:
    return images * torch.cat([red, torch.ones_like(red), blue], 1)


def add_fog(images: Tensor, noise: Tensor, density: Tensor, slope: Tensor) -> Tensor:
    """The cloud is as bright as the scene, since the same light falls on both."""
    cloud, light = make_fractal_noise(noise, slope), images.amax((1, 2, 3), keepdim=True)
    cloud = cloud - cloud.amin((2, 3), keepdim=True)
    cloud = cloud / cloud.amax((2, 3), keepdim=True)
    return (images + density * cloud) * (light / (light + density))


def add_veil(
    images: Tensor,
    noise: Tensor,
    level: Tensor,
    texture: Tensor,
    slope: Tensor,
    transmission: Tensor,
    blue: Tensor,
) -> Tensor:
    tint = 1 + torch.cat([-blue, torch.zeros_like(blue), blue], 1)
    return transmission * images + level * tint + texture * make_fractal_noise(noise, slope)


def add_streaks(
    images: Tensor,
    noise: Tensor,
    brightness: Tensor,
    rarity: Tensor,
    size: Tensor,
    length: Tensor,
    degrees: Tensor,
) -> Tensor:
    drops = torch.sigmoid(8 * (smooth_noise(noise, size) - rarity))
    return images + brightness * apply_motion_blur(drops, length, degrees)


def add_spots(
    images: Tensor, noise: Tensor, opacity: Tensor, rarity: Tensor, size: Tensor, grey: Tensor
) -> Tensor:
    return images + (grey - images) * opacity * torch.sigmoid(
        5 * (smooth_noise(noise, size) - rarity)
    )


def apply_tone_curve(images: Tensor, *knots: Tensor) -> Tensor:
    """Map 0 to 1 through straight lines between evenly spaced levels."""
    levels = torch.cat(knots, 1).flatten(1)
    position = images.flatten(1).clamp(0, 1) * (len(knots) - 1)
    knot_index = position.detach().long().clamp(max=len(knots) - 2)
    slopes = levels.diff().gather(1, knot_index)
    return torch.addcmul(levels.gather(1, knot_index), slopes, position - knot_index).view_as(
        images
    )


def rotate_hue(images: Tensor, degrees: Tensor) -> Tensor:
    """Rotate each colour about the axis of the greys."""
    angle, grey = degrees * (math.pi / 180), images.mean(1, keepdim=True)
    normal = (images.roll(1, 1) - images.roll(-1, 1)) / 3**0.5
    return grey + (images - grey) * angle.cos() + normal * angle.sin()


def transform_view(
    images: Tensor,
    degrees: Tensor,
    scale: Tensor,
    bulge: Tensor,
    offset_x: Tensor,
    offset_y: Tensor,
) -> Tensor:
    """Rotate, scale, radially distort and translate, as another mounting or lens does."""
    height, width = images.shape[2:]
    x, y = (torch.arange(side, device=images.device) - (side - 1) / 2 for side in (width, height))
    y, angle = y[:, None], degrees * (math.pi / 180)
    radial_scale = (1 + bulge * (x**2 + y**2) / (width / 2) ** 2) / scale
    shifts = [
        radial_scale * (x * angle.cos() - y * angle.sin()) - x - offset_x / 100 * width,
        radial_scale * (x * angle.sin() + y * angle.cos()) - y - offset_y / 100 * height,
    ]
    return displace_pixels(images, torch.cat(shifts, 1))


def dilate_images(images: Tensor, pixels: Tensor) -> Tensor:
    """Apply greyscale dilation or, for negative `pixels`, erosion."""
    sign = torch.where(pixels < 0, -1.0, 1.0)
    images = sign * images
    for iteration in range(MAX_DILATION):
        # Channels last, where pooling is several times faster.
        dilated = F.max_pool2d(images.contiguous(memory_format=torch.channels_last), 3, 1, 1)
        images = torch.lerp(images, dilated, (pixels.abs() - iteration).clamp(0, 1))
    return (sign * images).contiguous()


def denoise_images(images: Tensor, sigma: Tensor, threshold: Tensor) -> Tensor:
    """Lee's filter: blur where the local deviation is under a fraction of the image's."""
    mean = apply_gaussian_blur(images, sigma)
    variance = apply_gaussian_blur((images - mean).square().mean(1, keepdim=True), sigma).relu()
    floor = threshold**2 * variance.mean((2, 3), keepdim=True) + 1e-6
    return torch.lerp(mean, images, variance / (variance + floor))
