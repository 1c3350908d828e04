"""A small residual network with batch norm, for images of any size."""

import torch
from torch import Tensor, nn


def _build_stage(in_channels: int, out_channels: int, pool: bool = False) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        nn.MaxPool2d(2) if pool else nn.Identity(),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


def standardise_each_image(images: Tensor) -> Tensor:
    """Give each image mean 0 and variance 1, which undoes uniform haze, glare or darkness."""
    centred = images - images.mean((1, 2, 3), keepdim=True)
    return centred * torch.rsqrt(centred.square().mean((1, 2, 3), keepdim=True) + 1e-4)


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(_build_stage(width, width), _build_stage(width, width))

    def forward(self, features: Tensor) -> Tensor:
        return features + self.body(features)


class ResNet(nn.Module):
    """Maps (batch, 3, size, size) images in [0, 1] to (batch, classes) logits."""

    capturable = True

    def __init__(self, classes: int, size: int, width: int) -> None:
        super().__init__()
        self.features = nn.Sequential(
            _build_stage(3, width, pool=True),
            _build_stage(width, 2 * width),
            _build_stage(2 * width, 2 * width, pool=True),
            Residual(2 * width),
            _build_stage(2 * width, 4 * width, pool=True),
            Residual(4 * width),
        )
        self.head = nn.Linear(4 * width, classes)

    def forward(self, images: Tensor) -> Tensor:
        standardised = standardise_each_image(images).contiguous(memory_format=torch.channels_last)
        features = self.features(standardised)
        return self.head(features.mean((2, 3)))
