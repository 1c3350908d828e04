"""The distance from a set of images to a site's, by statistics that need no pairs or labels.

Statistics are computed per image, so that the distance captures how a corruption varies within and
between images, and not only its mean.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.models.thumbnail import THUMBNAIL_SIZE
from weatherproof.runtime.engine import Engine

DISTANCE_TOLERANCE = 0.015  # a distance that other photographs of the same condition may show
SHRINKAGE = 0.3
LEVELS = 8


def _average_maps(maps: Tensor) -> Tensor:
    """The mean of each map. The gradient of `mean` would divide every pixel, which is slow."""
    return maps.sum((2, 3)) / (maps.shape[2] * maps.shape[3])


def compute_pixel_statistics(images: Tensor) -> list[Tensor]:
    """Return three groups: tone and colour, edges at three scales, and where each lies."""

    def compute_log_magnitude(difference: Tensor) -> Tensor:
        return (_average_maps(difference.abs()) + 0.002).log()

    def compute_profile(difference: Tensor, axis: int) -> Tensor:
        line = F.adaptive_avg_pool1d(difference.abs().mean(axis), THUMBNAIL_SIZE - 1)[:, 0]
        return line / (line.mean(1, keepdim=True) + 0.002)

    grey = images.mean(1, keepdim=True)
    planes = torch.cat([grey, images[:, ::2] - images[:, 1:2]], 1)
    colour = _average_maps(planes)[..., None, None]
    levels = torch.linspace(0.02, 0.98, LEVELS, device=images.device)[:, None]
    subsampled = images[..., :: images.shape[2] // 11, :: images.shape[3] // 11].flatten(1)
    fractions_above = torch.sigmoid(30 * (subsampled[:, None] - levels)).mean(2)
    tone = [
        colour.flatten(1),
        (colour[:, 0, 0] + 0.02).log(),
        compute_log_magnitude(planes - colour),
        fractions_above,
    ]
    edges, downsampled = [], planes
    for _ in range(3):
        vertical, horizontal = downsampled.diff(dim=2), downsampled.diff(dim=3)
        diagonals = (vertical[:, :1, :, 1:] + sign * horizontal[:, :1, :-1] for sign in (1, -1))
        edges += [
            compute_log_magnitude(difference)
            for difference in (vertical, horizontal, vertical.diff(dim=3), *diagonals)
        ]
        edges += [
            (_average_maps(difference[:, :1].square()) + 1e-5).log() / 2
            for difference in (vertical, horizontal)
        ]
        downsampled = F.avg_pool2d(downsampled, 2)
    normalised = (grey - colour[:, :1]) / tone[2][:, :1, None, None].exp()
    layout = [compute_profile(grey.diff(dim=2), 3), compute_profile(grey.diff(dim=3), 2)]
    layout.append(F.adaptive_avg_pool2d(normalised, 6).flatten(1))
    return [torch.cat(group, 1) for group in (tone, edges, layout)]


def compute_network_statistics(network: nn.Module, images: Tensor) -> list[Tensor]:
    """Return, for the input of each batch norm, each channel's mean and log deviation."""
    groups = []

    def record_statistics(norm: Any, inputs: tuple[Tensor]) -> None:
        features = inputs[0].float()
        mean = _average_maps(features)
        variance = _average_maps(features.square()) - mean.square()
        groups.append(torch.cat([mean, (variance + 0.01 * norm.running_var).log() / 2], 1))

    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(record_statistics) for norm in norms]
    network(images)
    for hook in hooks:
        hook.remove()
    return groups


class Distance:
    """Compares the means and deviations of the statistics with those of the site's images.

    Each group is first decorrelated. Image content moves many statistics together, and would
    otherwise mask the corruption.
    """

    def __init__(self, network: nn.Module, engine: Engine, site: Iterable[Tensor]) -> None:
        self.network, self.engine = network, engine
        with torch.no_grad():
            groups = self.compute_statistics(site)
        self.centres = [group.mean(0) for group in groups]
        self.whiteners = [_compute_whitening_matrix(group) for group in groups]
        self.variances = [group.var(0, correction=0) + 0.01 for group in self.whiten_groups(groups)]

    def compute_statistics(self, batches: Iterable[Tensor]) -> list[Tensor]:
        def compute_groups(images: Tensor) -> list[Tensor]:
            with self.engine.autocast():
                groups = compute_network_statistics(self.network, images)
                if (margin := (images.shape[3] - THUMBNAIL_SIZE) // 2) >= THUMBNAIL_SIZE // 2:
                    # A thumbnail has lost the noise and the blur, which a crop still shows.
                    crop = images[
                        ..., margin : margin + THUMBNAIL_SIZE, margin : margin + THUMBNAIL_SIZE
                    ]
                    groups = groups[::2] + compute_network_statistics(self.network, crop)[:4]
            return compute_pixel_statistics(images) + groups

        return [torch.cat(parts) for parts in zip(*map(compute_groups, batches), strict=True)]

    def whiten_groups(self, groups: list[Tensor]) -> list[Tensor]:
        return [
            (group - centre) @ whitener
            for group, centre, whitener in zip(groups, self.centres, self.whiteners, strict=True)
        ]

    def __call__(self, *batches: Tensor) -> Tensor:
        terms = []
        for group, site_variance in zip(
            self.whiten_groups(self.compute_statistics(batches)), self.variances, strict=True
        ):
            variance, mean = torch.var_mean(group, 0)
            # Subtract the mean's sampling variance, which would penalise diversity.
            mean_term = (mean.square() - variance / len(group)) / site_variance
            variance_term = ((variance + 0.01) / site_variance).log().square() / 4
            terms.append((mean_term + variance_term).mean().log1p())
        return torch.stack(terms).mean()


def _compute_whitening_matrix(group: Tensor) -> Tensor:
    scale = group.std(0, correction=0) + 0.005
    standardised = (group - group.mean(0)) / scale
    eigenvalues, eigenvectors = torch.linalg.eigh(standardised.T @ standardised / len(group))
    return (
        (eigenvectors * ((1 - SHRINKAGE) * eigenvalues + SHRINKAGE).rsqrt())
        @ eigenvectors.T
        / scale[:, None]
    )
