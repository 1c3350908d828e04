"""MAT with its ascent amortised over the epochs, reusing the training pass's gradient."""

import torch
from torch import Tensor

from weatherproof.methods.base import Batch, ModelBased, Toolkit

NOISE_ROW_COUNT = 1024  # images share them, since a row can be several times an image's size


class MatFast(ModelBased):
    """Stores each image's z, and takes one sign step whenever the image is trained on.

    The noise is fixed, as in MAT's ascent: a z that maximises the loss under one noise sample
    has a much lower loss under another.
    """

    capturable = True
    z: Tensor
    noise: Tensor

    def __init__(self, tools: Toolkit, step_size: float, radius: float) -> None:
        super().__init__(tools)
        self.step_size, self.radius = step_size, radius
        initial_z = torch.empty(len(tools.clean), self.generator.z_size).uniform_(-radius, radius)
        self.register_buffer("z", initial_z)
        first_index = tools.clean.labels.new_zeros(1)
        code = self.generator.code(Batch.from_indices(tools.clean, first_index))
        code = code.expand(min(NOISE_ROW_COUNT, len(initial_z)), *code.shape[1:])
        self.register_buffer("noise", self.generator.draw(code, radius)[1])

    def counterpart(self, batch: Batch) -> Tensor:
        def update_z(gradient: Tensor) -> None:
            updated_z = self.z[batch.indices] + self.step_size * gradient.sign()
            self.z[batch.indices] = updated_z.clamp(-self.radius, self.radius)

        z = self.z[batch.indices].requires_grad_()
        z.register_hook(update_z)
        noise = self.noise[batch.indices % len(self.noise)]
        return self.generator.decode(self.generator.code(batch), z, noise)
