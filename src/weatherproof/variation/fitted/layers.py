"""`overlay`, trained on the distance as well as against its discriminator."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from weatherproof.variation.discriminator import Discriminator, standardise_images, step_optimiser
from weatherproof.variation.fitted.base import Fitted
from weatherproof.variation.fitted.context import FitContext
from weatherproof.variation.fitted.signals import rotate_noise
from weatherproof.variation.overlay import NOISE_GRID_SHAPES, Overlay, compute_content_loss

STEPS = 400
LR = 0.004
DISTANCE_WEIGHT = 2


class Layers(Fitted):
    """z is that of `overlay`, plus one component that rotates the noise."""

    z_size = Overlay.z_size + 1
    noise_channels = 5
    description = "given shade and a translucent layer"

    def __init__(self, effort: float) -> None:
        super().__init__(effort)
        self.overlay = Overlay(width=16, batch_size=32, rate=LR)

    @property
    def expected_batch_count(self) -> float:
        return self.effort * STEPS

    def decode(self, code: Tensor, z: Tensor, noise: Tensor) -> Tensor:
        height, width = code.shape[2:]
        padded = F.pad(rotate_noise(noise, z[:, -1]), [0, width % 2, 0, height % 2], "circular")
        *coarse, fine = F.pixel_unshuffle(padded, 2).tensor_split(
            list(range(1, len(NOISE_GRID_SHAPES) + 1)), 1
        )
        cells = (
            field.flatten(2)[..., : math.prod(scale)].unflatten(2, scale)
            for field, scale in zip(coarse, NOISE_GRID_SHAPES, strict=True)
        )
        fields = [F.interpolate(cell_grid, fine.shape[2:], mode="bilinear") for cell_grid in cells]
        return self.overlay.decode(code, z[:, :-1], torch.cat([*fields, fine], 1))

    def fit(self, context: FitContext) -> None:
        engine, batch_size = context.engine, context.batch_size // 2
        steps = context.scale_step_count(self.effort * STEPS)
        discriminator = Discriminator(24, scale_count=1).to(engine.device)
        optimisers = [
            torch.optim.Adam(module.parameters(), betas=(0.5, 0.99), fused=True)
            for module in (discriminator, self)
        ]
        for step in range(steps):
            for optimiser in optimisers:
                optimiser.param_groups[0]["lr"] = LR * min(1, 2.5 * (1 - step / steps))
            clean, site = context.sample_clean(batch_size), context.site.sample(batch_size)
            z, noise = self.draw(clean)
            z = (1.5 * z).clamp(-1, 1)  # gradient ascent ends on the boundary, so train there
            with engine.autocast():
                decoded = self.decode(clean, z, noise)
                real, generated = standardise_images(site, decoded)
                step_optimiser(
                    optimisers[0], discriminator.compute_discriminator_loss(real, generated)
                )
                loss = discriminator.compute_generator_loss(
                    generated
                ) + self.overlay.compute_regulariser(z[:, :-1])
            loss = (
                loss
                + compute_content_loss(clean, decoded)
                + DISTANCE_WEIGHT * context.distance(decoded)
            )
            step_optimiser(optimisers[1], loss)
