"""SAR (Niu et al. 2023): sharpness-aware Tent on confident images, with a reset on collapse."""

import math
from typing import Any

from torch import Tensor, nn

from weatherproof.adaptation.gradient import (
    GradientAdapter,
    compute_entropy,
    compute_entropy_margin,
    flatten_tensors,
)
from weatherproof.models.layers import find_affine_norms
from weatherproof.schema.jobs import Stream


class Sar(GradientAdapter):
    method_name = "sar"
    average: Tensor  # of the loss; negative until there is one

    def __init__(
        self, network: nn.Module, rho: float = 0.05, collapse: float | None = None, **options: Any
    ) -> None:
        """It resets when the average loss is below `collapse`. See also `GradientAdapter`."""
        super().__init__(network, **options)
        self.rho, self.requested_collapse = rho, collapse

    def build_state(self, sample: Tensor, stream: Stream) -> None:
        super().build_state(sample, stream)
        # The published 0.2 is for 1,000 classes, and entropies scale with their logarithm.
        default = 0.2 * math.log(self.class_count, 1000)
        self.collapse = default if self.requested_collapse is None else self.requested_collapse
        self.register_state("average", self.source[0].new_tensor(-1.0))

    def get_trainable_layers(self) -> list[nn.Module]:
        """Exclude a ResNet's last stage, or else the last quarter of the norm layers."""
        layers = find_affine_norms(self.network)
        lower_layers = [layer for name, layer in layers.items() if "layer4" not in name.split(".")]
        return (
            lower_layers[: max(1, 3 * len(layers) // 4)]
            if len(lower_layers) == len(layers)
            else lower_layers
        )

    def adapt_batch(self, images: Tensor) -> Tensor:
        logits = self.compute_logits(images)
        entropies, margin = compute_entropy(logits), compute_entropy_margin(logits)
        if not (selected := entropies < margin).any():
            return logits
        ascent = flatten_tensors(self.compute_gradients(entropies[selected].mean()))
        initial_weights = flatten_tensors(self.weights).detach()
        self.assign_vector(initial_weights + self.rho * ascent / (ascent.norm() + 1e-12))
        perturbed_entropies = compute_entropy(self.compute_logits(images))
        loss = perturbed_entropies[selected & (perturbed_entropies < margin)].mean()
        gradients = [] if loss.isnan() else self.compute_gradients(loss)
        self.assign_vector(initial_weights)
        if gradients:
            self.step(gradients)
            self.average.lerp_(loss.detach(), 1 if self.average < 0 else 0.1)
            if self.average < self.collapse:
                self.reset()
        return logits
