"""Deep CORAL (Sun and Saenko 2016): aligning the covariances of the two domains' logits."""

import torch
from torch import Tensor

from weatherproof.methods.base import Batch, Method, Toolkit


def compute_coral_loss(source: Tensor, target: Tensor) -> Tensor:
    """Return |C_source - C_target|_F^2 / (4 d^2) for two (batch, d) tensors."""
    with torch.autocast(source.device.type, enabled=False):
        centred = (values.float() - values.float().mean(0) for values in (source, target))
        # torch.cov would synchronise a GPU.
        first, second = (values.T @ values / (len(values) - 1) for values in centred)
        return (first - second).square().mean() / 4


class Coral(Method):
    uses_unlabelled = True
    accepts_any_range = True
    capturable = True

    def __init__(self, tools: Toolkit, weight: float) -> None:
        super().__init__(tools)
        self.weight = weight

    def objective(self, batch: Batch) -> Tensor:
        count = len(batch.labels)
        images = torch.cat([batch.images, self.tools.sample_target(count)])
        source, target = self.tools.classify(images).split(count)
        self.log_scalar("coral_loss", loss := compute_coral_loss(source, target))
        return self.tools.compute_total_loss(source, batch.labels) / count + self.weight * loss
