"""ZeroSiam: entropy minimisation through a projection, aligned with the unprojected prediction."""

from torch import Tensor

from weatherproof.adaptation.gradient import compute_entropy
from weatherproof.adaptation.projection import ProjectionAdapter, compute_kl_divergence

# The learning rates of the norm layers and of the projection, at a batch of 64.
RATES = {
    "group-norm": (2.5e-3, 2.5e-2),  # ResNet-50
    "wide-transformer": (5e-3, 5e-3),  # ViT-B
    "transformer": (1e-3, 1e-2),  # ViT-S
    "layer-norm": (2.5e-4, 2.5e-3),  # ConvNeXt-T
    "batch-norm": (2.5e-4, 2.5e-3),  # none is published
}


class ZeroSiam(ProjectionAdapter):
    method_name = "zerosiam"

    def get_default_rates(self, batch_size: int) -> tuple[float, float]:
        scale = min(1, batch_size / 32) if self.family == "group-norm" else batch_size / 64
        scale *= 2 if batch_size == 1 else 1
        rate, projection_rate = RATES[self.family]
        return scale * rate, scale * projection_rate

    def adapt_batch(self, images: Tensor) -> Tensor:
        logits, projected = self.compute_logit_pair(images)
        losses = (
            compute_entropy(projected)
            + compute_kl_divergence(projected, logits)
            + compute_kl_divergence(logits, projected)
        )
        self.step(self.compute_gradients(losses.mean()))
        return logits
