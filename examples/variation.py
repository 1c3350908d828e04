"""A custom variation model: `variations: [examples.variation:Tint]`."""

import torch
from torch import Tensor, nn

from weatherproof import Learner, Variation


class Tint(Variation):
    """Shifts each colour channel by a learned offset plus `reach` times the latent z."""

    z_size = 3

    def __init__(self, reach: float = 0.1) -> None:
        super().__init__()
        self.reach, self.shift = reach, nn.Parameter(torch.zeros(3))

    def decode(self, code: Tensor, z: Tensor, noise: Tensor) -> Tensor:
        return (code + (self.shift + self.reach * z)[:, :, None, None]).clamp(0, 1)

    def learner(self) -> Learner:
        return MatchMeans(self)


class MatchMeans(Learner):
    batch_size = 32

    def __init__(self, model: Tint) -> None:
        super().__init__()
        self.model = model
        self.optimisers = [torch.optim.Adam(model.parameters(), 0.01)]

    def step(self, clean: Tensor, corrupted: Tensor) -> Tensor:
        loss = (self.model(clean) - corrupted).mean((0, 2, 3)).square().sum()
        self.optimisers[0].zero_grad()
        loss.backward()
        self.optimisers[0].step()
        return loss.detach()
