"""A control: training on real corrupted images with their labels, which other methods lack."""

import torch
from torch import Tensor

from weatherproof.data.image_set import UNLABELLED
from weatherproof.errors import UserError
from weatherproof.methods.base import Batch, Method, Toolkit


class Oracle(Method):
    capturable = True
    accepts_any_range = True

    def __init__(self, tools: Toolkit) -> None:
        super().__init__(tools)
        assert tools.corrupted is not None
        self.corrupted = tools.corrupted
        if (self.corrupted.labels == UNLABELLED).any():
            raise UserError(
                "methods: oracle needs every corrupted training image in a class directory."
            )

    def counterpart(self, batch: Batch) -> tuple[Tensor, Tensor]:
        indices = torch.randint_like(batch.indices, len(self.corrupted))
        return self.tools.augment(self.corrupted[indices]), self.corrupted.labels[indices]
