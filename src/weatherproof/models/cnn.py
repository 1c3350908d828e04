"""The classifier of Robey et al. 2020: two convolutions and two fully connected layers."""

import torch
from torch import Tensor, nn


class Cnn(nn.Module):
    """Maps (batch, 3, size, size) images in [0, 1] to (batch, classes) logits."""

    batch_norm = False
    capturable = True

    def __init__(self, classes: int, size: int, width: int, hidden: int) -> None:
        super().__init__()
        norm2d = nn.BatchNorm2d if self.batch_norm else nn.Identity
        norm1d = nn.BatchNorm1d if self.batch_norm else nn.Identity
        self.features = nn.Sequential(
            nn.Conv2d(3, width, 3),
            norm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, 2 * width, 3),
            norm2d(2 * width),
            nn.MaxPool2d(2),  # commutes with ReLU, which then has a quarter of the work
            nn.ReLU(),
            nn.Dropout2d(0.25),
        )
        self.head = nn.Sequential(
            nn.Linear(2 * width * ((size - 4) // 2) ** 2, hidden),
            norm1d(hidden),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(hidden, classes),
        )

    def forward(self, images: Tensor) -> Tensor:
        features = self.features(images.contiguous(memory_format=torch.channels_last))
        return self.head(features.permute(0, 2, 3, 1).flatten(1))


class BatchNormCnn(Cnn):
    """The hidden layer is normalised too; with the convolutions alone, clean accuracy drops."""

    batch_norm = True
    capturable = True
