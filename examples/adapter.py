"""A custom TTA method: `evaluation: {adaptations: [examples.adapter:Centring]}`."""

import torch
from torch import Tensor, nn

from weatherproof import Adapter


class Centring(Adapter):
    """Subtracts the running mean of the logits, which a corruption often biases to one class."""

    resumable = True
    mean: Tensor

    def __init__(self, network: nn.Module, classes: int, memory: float = 0.9) -> None:
        super().__init__(network)
        self.memory = memory
        self.register_buffer("mean", torch.zeros(classes))

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        logits = self.network(images).float()
        self.mean.lerp_(logits.mean(0), 1 - self.memory)
        return logits - self.mean
