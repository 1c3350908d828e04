"""MUNIT's content and style encoders (Huang et al. 2018). Images are in [-1, 1]."""

from torch import Tensor, nn

from weatherproof.variation.convolution import Convolution
from weatherproof.variation.munit.norms import InstanceNorm


def _build_normalised_convolution(
    in_channels: int, out_channels: int, size: int, stride: int = 1
) -> nn.Module:
    """Instance norm cancels a bias, so the convolution has none."""
    return nn.Sequential(
        Convolution(in_channels, out_channels, size, stride, bias=False), InstanceNorm()
    )


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _build_normalised_convolution(width, width, 3),
            nn.ReLU(),
            _build_normalised_convolution(width, width, 3),
        )

    def forward(self, features: Tensor) -> Tensor:
        return features + self.body(features)


def build_content_encoder(width: int, halvings: int, blocks: int) -> nn.Sequential:
    layers = nn.Sequential(_build_normalised_convolution(3, width, 7), nn.ReLU())
    for _ in range(halvings):
        layers.extend([_build_normalised_convolution(width, 2 * width, 4, 2), nn.ReLU()])
        width *= 2
    return layers.extend([ResidualBlock(width) for _ in range(blocks)])


def build_style_encoder(width: int, halvings: int, z_size: int) -> nn.Sequential:
    layers = nn.Sequential(Convolution(3, width, 7), nn.ReLU())
    for width_factor in [2] * halvings + [1, 1]:
        layers.extend([Convolution(width, width_factor * width, 4, 2), nn.ReLU()])
        width *= width_factor
    return layers.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, z_size)])
