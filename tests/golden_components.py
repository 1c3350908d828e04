"""Smooth, untrained components, which isolate a golden run's method or adapter from the rest."""

from torch import nn

from weatherproof import Variation


class Tint(Variation):
    """Every element of z changes the image, so that each search finds another counterpart."""

    def decode(self, code, z, noise):
        gain, shift, contrast = z[..., None, None].split([3, 3, 2], 1)
        centred = code - code.mean((2, 3), keepdim=True)
        toned = code + 0.3 * contrast[:, :1] * centred + contrast[:, 1:] * centred.square()
        return toned * (1 + 0.4 * gain) + 0.3 * shift


class ConfidentNetwork(nn.Sequential):
    """Its entropies lie on both sides of the margin below which EATA and SAR take a step."""

    def __init__(self, classes, size):
        super().__init__(
            nn.Conv2d(3, 8, 3, stride=2),
            nn.BatchNorm2d(8),
            nn.SiLU(),
            nn.Conv2d(8, 16, 3, stride=2),
            nn.BatchNorm2d(16),
            nn.SiLU(),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.LayerNorm(64),
            nn.Linear(64, classes),
        )
        nn.init.uniform_(self[-1].weight, -0.8, 0.8)
