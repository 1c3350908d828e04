"""AT: adversarial training on pixels (Madry et al. 2017)."""

from torch import Tensor

from weatherproof.methods.ascent import run_gradient_ascent
from weatherproof.methods.base import Batch, Method, Toolkit


class AdversarialTraining(Method):
    capturable = True

    def __init__(self, tools: Toolkit, steps: int, step_size: float, radius: float) -> None:
        super().__init__(tools)
        self.steps, self.step_size, self.radius = steps, step_size, radius

    def counterpart(self, batch: Batch) -> Tensor:
        lower_bound = (batch.images - self.radius).clamp(min=0)
        upper_bound = (batch.images + self.radius).clamp(max=1)
        return run_gradient_ascent(
            lambda images: self.tools.losses(images, batch.labels),
            batch.images,
            lambda images: images.clamp(lower_bound, upper_bound),
            self.steps,
            self.step_size,
        )
