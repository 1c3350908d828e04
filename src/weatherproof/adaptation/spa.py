"""SPA: train two degraded views of each image to give the prediction of the image itself."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.adaptation.pixel_range import compute_pixel_range, find_normalisation
from weatherproof.adaptation.projection import ProjectionAdapter, compute_kl_divergence
from weatherproof.schema.jobs import Stream

PATCH_SIZE = 16
DEFAULT_NORMALISATION = (0.45, 0.225)  # ImageNet's, averaged over the channels
# The learning rates at a batch of 64, then `mask_probability` and `noise_fraction`.
TRANSFORMER_DEFAULTS = (0.01, 0.05, 0.2, 0.4)  # ViT-B
CONVOLUTIONAL_DEFAULTS = (0.0025, 0.025, 0.1, 0.1)  # ResNet-50 with group norm


def mask_low_frequencies(images: Tensor, probability: float) -> Tensor:
    """Zero each Fourier coefficient in the central fifth of each side with `probability`."""
    rows, columns = (
        torch.arange(-(side // 10), side // 10 + 1, device=images.device)
        for side in images.shape[2:]
    )
    pair_count = (len(rows) * len(columns) + 1) // 2
    is_kept = torch.rand(*images.shape[:2], pair_count, device=images.device) >= probability
    # Reversing the flattened square maps each frequency to its conjugate.
    is_kept = torch.cat([is_kept, is_kept[..., :-1].flip(2)], 2).unflatten(2, (len(rows), -1))
    spectrum = torch.fft.fft2(images)
    spectrum[:, :, rows[:, None], columns] *= is_kept
    return torch.fft.ifft2(spectrum).real


def inject_noise(images: Tensor, amplitudes: Tensor) -> Tensor:
    """Blend each patch with noise, in the proportion of its squared entry of `amplitudes`."""
    fractions = F.interpolate(amplitudes.square()[None, None], images.shape[2:])
    noise = torch.randn(images.shape, device=images.device)
    return torch.lerp(images, noise, fractions).clamp(images.min(), images.max())


class Spa(ProjectionAdapter):
    method_name = "spa"
    amplitudes: nn.Parameter  # a: one for each patch

    def __init__(
        self,
        network: nn.Module,
        mask_probability: float | None = None,
        noise_fraction: float | None = None,
        **options: Any,
    ) -> None:
        """None is the default for the network's family. See also `ProjectionAdapter`."""
        super().__init__(network, **options)
        self.requested_probability, self.requested_fraction = mask_probability, noise_fraction

    @property
    def defaults(self) -> tuple[float, float, float, float]:
        return TRANSFORMER_DEFAULTS if self.traits.is_transformer else CONVOLUTIONAL_DEFAULTS

    def get_default_rates(self, batch_size: int) -> tuple[float, float]:
        scale = min(1, batch_size / 64)
        if self.family == "layer-norm":  # a ConvNeXt diverges at the rates of a ResNet
            scale /= 10
        return scale * self.defaults[0], scale * self.defaults[1]

    def build_state(self, sample: Tensor, stream: Stream) -> None:
        super().build_state(sample, stream)
        self.normalisation = find_normalisation(self.network, sample)
        self.mask_probability = self.requested_probability or self.defaults[2]
        self.noise_fraction = self.requested_fraction or self.defaults[3]
        grid = [math.ceil(side / PATCH_SIZE) for side in sample.shape[2:]]
        amplitudes = self.projection.new_full(grid, self.noise_fraction**0.5)
        self.register_state("amplitudes", nn.Parameter(amplitudes))
        ascent = torch.optim.SGD([self.amplitudes], 1, momentum=0.9, maximize=True)
        self.optimisers = [*self.optimisers, ascent]

    def make_views(self, images: Tensor) -> list[Tensor]:
        """Degrade the normalised `images`, and return both views in the network's input range."""
        black, span = compute_pixel_range(images, self.normalisation)
        mean, deviation = self.normalisation or DEFAULT_NORMALISATION
        offset, scale = black + span * mean, span * deviation
        normalised = (images.float() - offset) / scale
        masked = mask_low_frequencies(normalised, self.mask_probability)
        noisy = inject_noise(normalised, self.amplitudes)
        return [torch.addcmul(offset, view, scale) for view in (masked, noisy)]

    def adapt_batch(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            logits = self.compute_logits(images)
        gradients = []  # each view's graph is freed before the next is built
        for view in self.make_views(images):
            view_logits = self.compute_logit_pair(view)[1]
            if (selected := logits.softmax(1).amax(1) > view_logits.softmax(1).amax(1)).any():
                loss = compute_kl_divergence(logits, view_logits)[selected].mean()
                gradients.append(self.compute_gradients(loss))
        if gradients:
            self.step([torch.stack(terms).sum(0) for terms in zip(*gradients, strict=True)])
            with torch.no_grad():
                self.amplitudes.mul_((self.noise_fraction / self.amplitudes.square().mean()).sqrt())
        return logits
