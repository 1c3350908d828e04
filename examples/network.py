"""A custom network: `classifiers: [examples.network:Perceptron]`."""

from torch import nn


class Perceptron(nn.Sequential):
    def __init__(self, classes: int, size: int, hidden: int = 64) -> None:
        super().__init__(
            nn.Flatten(),
            nn.Linear(3 * size * size, hidden),
            nn.BatchNorm1d(hidden),
            nn.ReLU(),
            nn.Linear(hidden, classes),
        )
