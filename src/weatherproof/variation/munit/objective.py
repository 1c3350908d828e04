"""MUNIT's training objective: equation 5 of Huang et al. 2018."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from weatherproof.variation.base import Learner
from weatherproof.variation.discriminator import Discriminator, step_optimiser

IMAGE_WEIGHT = 10.0  # the content, style and adversarial terms have weight 1


class MunitLearner(Learner):
    """Trains the clean domain's autoencoder and the corrupted domain's against each other."""

    capturable = True

    def __init__(
        self, domains: nn.ModuleList, width: int, batch_size: int, learning_rate: float
    ) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.domains: Any = domains
        self.discriminators: Any = nn.ModuleList(
            Discriminator(width, scale_count=3, weight_std=0.02) for _ in domains
        )
        self.optimisers = [
            torch.optim.Adam(
                module.parameters(), learning_rate, (0.5, 0.999), weight_decay=1e-4, fused=True
            )
            for module in (self.discriminators, self.domains)
        ]

    def step(self, clean: Tensor, corrupted: Tensor) -> Tensor:
        # At batch size 1, memory traffic for weights dominates, and autocast would cast each
        # kernel again on every pass.
        device_type, cast_kernels = clean.device.type, {}
        if torch.is_autocast_enabled(device_type):
            kernels = (
                pair for pair in self.domains.named_parameters("domains") if pair[1].ndim == 4
            )
            cast_kernels = {
                name: kernel.to(torch.get_autocast_dtype(device_type)) for name, kernel in kernels
            }
        return functional_call(self, cast_kernels, (clean, corrupted), tie_weights=False)

    def forward(self, clean: Tensor, corrupted: Tensor) -> Tensor:
        real_batches = [2 * clean - 1, 2 * corrupted - 1]
        contents = [
            autoencoder.content(real)
            for autoencoder, real in zip(self.domains, real_batches, strict=True)
        ]
        discriminator_loss = loss = clean.new_zeros(())
        translations = []
        for autoencoder, discriminator, real, content, other_content in zip(
            self.domains, self.discriminators, real_batches, contents, contents[::-1], strict=True
        ):
            style = autoencoder.style(real).float()
            random_style = torch.randn_like(style)
            decoded = autoencoder.decoder(
                torch.cat([content, other_content]), torch.cat([style, random_style])
            )
            reconstructed, translated = decoded.chunk(2)
            translations.append(translated)
            loss = (
                loss
                + IMAGE_WEIGHT * F.l1_loss(reconstructed, real)
                + F.l1_loss(autoencoder.content(translated), other_content)
                + F.l1_loss(autoencoder.style(translated), random_style)
            )
            with torch.no_grad():
                generated = autoencoder.decoder(other_content, torch.randn_like(style))
            discriminator_loss = discriminator_loss + discriminator.compute_discriminator_loss(
                real, generated
            )
        step_optimiser(self.optimisers[0], discriminator_loss)
        for discriminator, translated in zip(self.discriminators, translations, strict=True):
            loss = loss + discriminator.compute_generator_loss(translated)
        step_optimiser(self.optimisers[1], loss)
        return loss.detach()
