"""A distance between the low-level statistics of two unpaired, unlabelled image sets."""

import torch
from torch import Tensor
from torch.nn import functional as F


def compute_appearance_features(images: Tensor) -> Tensor:
    """Return (batch, 13) features: colour, contrast, saturation and edge strength at 3 scales."""
    mean_colour, grey = images.mean((2, 3), keepdim=True), images.mean(1, keepdim=True)
    # Absolute deviations, because torch's `std` would cost a third of an `overlay` step.
    deviations = [*(images - mean_colour).split(1, 1), images - grey]
    for scaled_images in (images, F.avg_pool2d(grey, 2), F.avg_pool2d(grey, 4)):
        deviations += [scaled_images.diff(dim=2), scaled_images.diff(dim=3)]
    magnitudes = [deviation.abs().mean((1, 2, 3)) for deviation in deviations]
    return torch.cat([mean_colour.flatten(1), torch.stack(magnitudes, 1)], 1)


def compute_energy_distance(first: Tensor, second: Tensor) -> Tensor:
    """Return Székely's energy distance between two (count, features) samples."""
    between_distance = torch.cdist(first, second).mean()
    within_distance = torch.cdist(first, first).mean() + torch.cdist(second, second).mean()
    return (2 * between_distance - within_distance).clamp(min=0)
