"""Tent (Wang et al. 2021): minimise the batch's mean entropy."""

from torch import Tensor

from weatherproof.adaptation.gradient import GradientAdapter, compute_entropy


class Tent(GradientAdapter):
    def adapt_batch(self, images: Tensor) -> Tensor:
        logits = self.compute_logits(images)
        self.step(self.compute_gradients(compute_entropy(logits).mean()))
        return logits
