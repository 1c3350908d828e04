"""Base classes of a variation model G(x, z) and of its trainer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from weatherproof.runtime.engine import Engine


class Learner(nn.Module):
    """Trains a variation model. Checkpoints save its submodules, buffers and optimisers."""

    batch_size: int
    optimisers: Sequence[torch.optim.Optimizer]

    def step(self, clean: Tensor, corrupted: Tensor) -> Tensor:
        """Train on one unpaired, unlabelled batch of each domain, and return the loss."""
        raise NotImplementedError


class Variation(nn.Module):
    """G(x, z) = decode(encode(x), z, noise). Images are (batch, 3, height, width) in [0, 1]."""

    z_size = 8
    compiles = True  # whether `decode` supports torch.compile

    @property
    def description(self) -> str | None:
        """A description of the transformation, for the report."""
        return None

    @property
    def warning(self) -> str | None:
        """A warning about the model's quality, for the report."""
        return None

    def encode(self, images: Tensor) -> Tensor:
        """Return the part of G that is independent of z. Training caches it for each image."""
        return images

    def noise(self, code: Tensor) -> Tensor:
        """Sample the noise, one row per image, that is constant during gradient ascent on z."""
        return code.new_empty(len(code), 0)

    def draw(self, code: Tensor, radius: float = 1.0) -> tuple[Tensor, Tensor]:
        """Return z, (batch, z_size) and uniform in [-radius, radius], and the noise."""
        z = torch.empty(len(code), self.z_size, device=code.device).uniform_(-radius, radius)
        return z, self.noise(code)

    def decode(self, code: Tensor, z: Tensor, noise: Tensor) -> Tensor:
        """Return the corrupted images, differentiably in z."""
        raise NotImplementedError

    def learner(self) -> Learner | None:
        """Return this model's `Learner`, or None if it is not trained by gradient descent."""
        return None

    def freeze(self, dtype: torch.dtype = torch.float32) -> None:
        """Disable training permanently. A model may also precompute its weights in `dtype`."""
        self.eval().requires_grad_(False)

    def optimise_for_engine(self, engine: Engine) -> "Variation":
        """Return an equivalent of this frozen model whose `decode` is fastest on `engine`."""
        return self

    def forward(self, images: Tensor) -> Tensor:
        """Corrupt each image with a random z."""
        code = self.encode(images)
        return self.decode(code, *self.draw(code))
