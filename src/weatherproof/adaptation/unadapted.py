"""No adaptation."""

import torch
from torch import Tensor, nn

from weatherproof.adaptation.base import Adapter
from weatherproof.models.outputs import get_logits


class Unadapted(Adapter):
    resumable = stateless = True
    takes_snapshot = False

    def __init__(self, network: nn.Module, chunk_size: int | None = None) -> None:
        """`chunk_size` limits the images per forward pass, if the logits are batch-independent."""
        super().__init__(nn.Identity())
        self.network, self.chunk_size = network.eval(), chunk_size  # unchanged, so not copied

    def reset(self) -> None:
        """It has no state."""

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        chunks = images.split(self.chunk_size or len(images))
        return torch.cat([get_logits(self.network(chunk)) for chunk in chunks])
