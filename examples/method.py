"""A custom training method: `methods: [examples.method:Corners]`."""

from torch import Tensor

from weatherproof import Batch, ModelBased


class Corners(ModelBased):
    """MDA with each latent z at a random corner of [-1, 1]^z_size."""

    def counterpart(self, batch: Batch) -> Tensor:
        code = self.generator.code(batch)
        z, noise = self.generator.draw(code, 1.0)
        return self.generator.decode(code, z.sign(), noise)
