"""RandAugment (Cubuk et al. 2020), by torchvision's transform.

torchvision samples the operations on the host, so it is not capturable.
"""

import torch
from torch import Tensor
from torchvision.transforms import v2

from weatherproof.methods.base import Batch, Method, Toolkit

GROUP_COUNT = 8


class RandAugment(Method):
    def __init__(self, tools: Toolkit, operations: int, magnitude: int) -> None:
        super().__init__(tools)
        self.operation_count = operations
        self.apply_operation = v2.RandAugment(num_ops=1, magnitude=magnitude)

    def objective(self, batch: Batch) -> Tensor:
        logits = self.tools.classify(self.augment_images(batch.images))
        return self.tools.compute_total_loss(logits, batch.labels) / len(logits)

    def augment_images(self, images: Tensor) -> Tensor:
        """Give each image the distribution that `v2.RandAugment` gives it, in a few calls.

        One call applies one operation to all its images, so each round partitions the batch into
        new random groups.
        """
        pixels = (255 * images).round().to(torch.uint8)
        with torch.autocast(images.device.type, enabled=False):
            for _ in range(self.operation_count):
                order = torch.randperm(len(pixels)).to(pixels.device, non_blocking=True)
                for indices in order.chunk(GROUP_COUNT):
                    pixels[indices] = self.apply_operation(pixels[indices])
        return pixels / 255
