"""Five approximations to the maximum loss over z. MDA, MRT and MAT are by Robey et al. 2020.

|                    | no ascent | T ascent steps |
| start at zero      |           | MAT            |
| one random draw    | MDA       | MDAT           |
| worst of k draws   | MRT       | MRAT           |
"""

import torch
from torch import Tensor

from weatherproof.methods.ascent import run_gradient_ascent
from weatherproof.methods.base import Batch, ModelBased, Toolkit


class Search(ModelBased):
    """Starts from the worst of `samples` draws, or from zero if that is 0, then ascends."""

    capturable = True

    def __init__(
        self, tools: Toolkit, samples: int, radius: float, steps: int = 0, step_size: float = 0
    ) -> None:
        super().__init__(tools)
        self.samples, self.steps, self.step_size, self.radius = samples, steps, step_size, radius

    @torch.no_grad()
    def counterpart(self, batch: Batch) -> Tensor:
        code = self.generator.code(batch)
        if self.samples > 1:
            z, noise, images = self.sample_worst_of_k(code, batch.labels)
            if not self.steps:
                return images
        else:
            z, noise = self.generator.draw(code, self.radius if self.samples else 0.0)
        return self.generator.decode(code, self.maximise_loss(code, batch.labels, z, noise), noise)

    def sample_worst_of_k(self, code: Tensor, labels: Tensor) -> list[Tensor]:
        """Return, for each image, the z, noise and decoded image of its highest-loss sample."""
        worst: list[Tensor] = []
        for _ in range(self.samples):
            z, noise = self.generator.draw(code, self.radius)
            images = self.generator.decode(code, z, noise)
            candidate = [self.tools.losses(images, labels), z, noise, images]
            worst = worst or candidate
            is_worse = candidate[0] > worst[0]
            worst = [
                _select_rows(is_worse, new, old) for new, old in zip(candidate, worst, strict=True)
            ]
        return worst[1:]

    def maximise_loss(self, code: Tensor, labels: Tensor, z: Tensor, noise: Tensor) -> Tensor:
        return run_gradient_ascent(
            lambda z: self.tools.losses(self.generator.decode(code, z, noise), labels),
            z,
            lambda z: z.clamp(-self.radius, self.radius),
            self.steps,
            self.step_size,
        )


def _select_rows(mask: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return torch.where(mask.view(-1, *[1] * (new.ndim - 1)), new, old)
