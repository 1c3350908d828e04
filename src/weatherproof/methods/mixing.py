"""Mixup (Zhang et al. 2018) and CutMix (Yun et al. 2019), by torchvision's transforms.

torchvision samples the mixing ratio and the box on the host, so neither is capturable.
"""

from typing import Any

from torch import Tensor
from torchvision.transforms import v2

from weatherproof.methods.base import Batch, Method, Toolkit


class Mixup(Method):
    """Trains on convex combinations of pairs of images, and of their labels."""

    accepts_any_range = True
    transform_class: Any = v2.MixUp

    def __init__(self, tools: Toolkit, alpha: float) -> None:
        super().__init__(tools)
        self.mix = self.transform_class(alpha=alpha, num_classes=tools.clean.class_count)

    def objective(self, batch: Batch) -> Tensor:
        images, soft_labels = self.mix(batch.images, batch.labels)
        return self.tools.compute_total_loss(self.tools.classify(images), soft_labels) / len(images)


class CutMix(Mixup):
    """Pastes a box of another image into each image, and mixes the labels by area."""

    accepts_any_range = True
    transform_class = v2.CutMix
