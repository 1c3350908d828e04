"""ROID (Marsden et al. 2024): weighted self-training with weight ensembling."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.adaptation.gradient import GradientAdapter, compute_entropy
from weatherproof.adaptation.pixel_range import compute_pixel_range, find_normalisation
from weatherproof.schema.jobs import Stream


def compute_soft_likelihood_ratio(probabilities: Tensor) -> Tensor:
    capped = probabilities.clamp(max=0.99)
    return -(capped * (capped / (1 - capped) + 1e-5).log()).sum(1)


def compute_symmetric_cross_entropy(first: Tensor, second: Tensor) -> Tensor:
    products = first.softmax(1) * second.log_softmax(1) + second.softmax(1) * first.log_softmax(1)
    return -products.sum(1) / 2


def apply_prior_correction(logits: Tensor) -> Tensor:
    """Multiply by the batch's smoothed class prior. It is scaled to a mean of 1, which changes no
    label; as published, every confidence would be near 1/K."""
    prior = logits.softmax(1).mean(0)
    smoothed = prior + max(1 / logits.shape[0], 1 / logits.shape[1]) / prior.max()
    return logits * smoothed / smoothed.mean()


def augment_images(images: Tensor) -> Tensor:
    """Apply a random tone jitter and a small affine transform. A flip could change the class."""
    rotation, zoom, shift_x, shift_y, gain, contrast = (
        2 * torch.rand(6, len(images), device=images.device) - 1
    )
    cos, sin = ((1 + 0.1 * zoom) * function(0.25 * rotation) for function in (torch.cos, torch.sin))
    matrices = torch.stack([cos, -sin, shift_x / 8, sin, cos, shift_y / 8], 1).view(-1, 2, 3)
    with torch.autocast(images.device.type, enabled=False):
        grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
        warped = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    jittered = torch.lerp(
        warped.mean((1, 2, 3), keepdim=True), warped, 1 + 0.3 * contrast.view(-1, 1, 1, 1)
    )
    return (jittered * (1 + 0.4 * gain.view(-1, 1, 1, 1))).clamp(0, 1)


def _scale_to_unit_range(values: Tensor) -> Tensor:
    return (values - values.min()) / (values.max() - values.min()).clamp(min=1e-12)


class Roid(GradientAdapter):
    method_name = "roid"
    average: Tensor  # of the probabilities

    def __init__(self, network: nn.Module, nesterov: bool = True, **options: Any) -> None:
        """The options are those of `GradientAdapter`."""
        super().__init__(network, nesterov=nesterov, **options)

    def build_state(self, sample: Tensor, stream: Stream) -> None:
        super().build_state(sample, stream)
        self.normalisation = find_normalisation(self.network, sample)
        uniform = self.source[0].new_full([self.class_count], 1 / self.class_count)
        self.register_state("average", uniform)

    @torch.no_grad()
    def ensemble_weights(self) -> None:
        torch._foreach_lerp_(self.weights, self.source, 0.01)

    def adapt_batch(self, images: Tensor) -> Tensor:
        logits = self.compute_logits(images)
        probabilities = logits.detach().softmax(1)
        diversity = _scale_to_unit_range(1 - F.cosine_similarity(probabilities, self.average[None]))
        certainty = _scale_to_unit_range(-compute_entropy(logits.detach()))
        selected = diversity >= diversity.mean()
        sample_weights = (3 * diversity * certainty).exp()[selected] / len(images)
        self.average.lerp_(probabilities.mean(0), 0.1)
        losses = compute_soft_likelihood_ratio(logits[selected].softmax(1))
        if len(losses) > 1:  # batch norm may raise for a batch of one image
            black, span = compute_pixel_range(images, self.normalisation)
            view = augment_images((images[selected] - black) / span)
            augmented = self.compute_logits(torch.addcmul(black, view, span))
            losses = losses + compute_symmetric_cross_entropy(augmented, logits[selected])
        self.step(self.compute_gradients((sample_weights * losses).sum()))
        self.ensemble_weights()
        return apply_prior_correction(logits.detach())
