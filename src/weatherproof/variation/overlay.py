"""A small variation model that applies learned image operations to its input.

z sets a blur, a gain, a colour matrix, a tone curve and grain, and conditions three convolutions
that map noise to shading and a translucent layer. It is initialised near the identity, so it
preserves the content unless the corrupted images require a change.
"""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.variation.appearance import compute_appearance_features, compute_energy_distance
from weatherproof.variation.base import Learner, Variation
from weatherproof.variation.discriminator import Discriminator, standardise_images, step_optimiser

TAP_COUNT = 11
KNOTS = (0.25, 0.5, 0.75)
# (rows, columns) of each low-resolution noise field; the last two are anisotropic.
NOISE_GRID_SHAPES = ((8, 8), (4, 4), (2, 2), (2, 16), (16, 2))
FINE_FIELD_COUNT = 3
EMA_DECAY = 0.99
TONE_CURVE_WEIGHT = 0.3
APPEARANCE_WEIGHT = 0.3


def blur_images(images: Tensor, taps: Tensor) -> Tensor:
    """Filter each image separably with its (2, tap count) `taps`, with replicate padding."""

    def build_matrix(weights: Tensor, length: int) -> Tensor:
        rows = torch.arange(length, device=images.device)
        offsets = (torch.arange(TAP_COUNT, device=images.device) - TAP_COUNT // 2) * max(
            1, length // 32
        )
        source_indices = (rows + offsets[:, None]).clamp(0, length - 1)
        shifts = (source_indices[..., None] == rows).to(weights.dtype)
        return (weights @ shifts.flatten(1)).view(-1, length, length)

    height, width = images.shape[2:]
    row_filtered = images.flatten(1, 2) @ build_matrix(taps[:, 1], width).mT
    return build_matrix(taps[:, 0], height)[:, None] @ row_filtered.view_as(images)


def recolour_images(images: Tensor, colour_matrix: Tensor, slope_changes: Tensor) -> Tensor:
    """Apply a (3, 4) affine colour map, then a piecewise-linear tone curve, to each image."""
    mixed = torch.baddbmm(colour_matrix[..., 3:], colour_matrix[..., :3], images.flatten(2))
    toned = mixed
    for knot, slope_change in zip(KNOTS, slope_changes.unbind(1), strict=True):
        toned = torch.addcmul(toned, slope_change.view(-1, 1, 1), (mixed - knot).relu_())
    return toned.view_as(images)


def quantise_images(images: Tensor) -> Tensor:
    """Clip to [0, 1] and round to 8 bits, with a straight-through gradient."""
    # hardtanh's gradient takes one pass, and clamp's four. Flattening makes it contiguous.
    clipped = F.hardtanh(images.flatten(), 0, 1).view_as(images)
    rounded = (255 * clipped.detach()).round_().div_(255)
    return clipped + rounded.sub_(clipped.detach()) if clipped.requires_grad else rounded


def shuffle_pixels(maps: Tensor) -> Tensor:
    """Return `pixel_shuffle(maps, 2)`, contiguous and in float32."""
    if torch.compiler.is_compiling() or not maps.is_cpu:
        return F.pixel_shuffle(maps.float().contiguous(), 2)
    # As complex numbers, horizontal neighbours move together, in a quarter of the time.
    batch_size, _, height, width = maps.shape
    pairs = torch.view_as_complex(maps.float().permute(0, 2, 3, 1).contiguous().view(-1, 2))
    rows = pairs.view(batch_size, height, width, -1, 2).permute(0, 3, 1, 4, 2).contiguous()
    return torch.view_as_real(rows).view(batch_size, -1, 2 * height, 2 * width)


class Overlay(Variation):
    capturable = True

    def __init__(self, width: int, batch_size: int, rate: float) -> None:
        super().__init__()
        self.learner_arguments = (batch_size, rate)
        self.control_sizes = [len(KNOTS), 2 * TAP_COUNT, 1, 12, 1, 1, width, width]
        output_layer = nn.Linear(32, sum(self.control_sizes))
        self.knobs = nn.Sequential(nn.Linear(self.z_size, 32), nn.SiLU(), output_layer)
        self.first = nn.Conv2d(FINE_FIELD_COUNT + len(NOISE_GRID_SHAPES), width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)
        self.third = nn.Conv2d(width, 5 * 4, 3, padding=1)
        with torch.no_grad():
            for weights in (*output_layer.parameters(), *self.third.parameters()):
                weights.mul_(0.1)

    def noise(self, code: Tensor) -> Tensor:
        """Return noise fields at half resolution, followed by the pixel-unshuffled grain."""
        half_size = [(side + 1) // 2 for side in code.shape[2:]]
        coarse = (
            torch.randn(len(code), 1, *grid_shape, device=code.device)
            for grid_shape in NOISE_GRID_SHAPES
        )
        fine = torch.randn(len(code), FINE_FIELD_COUNT + 3 * 4, *half_size, device=code.device)
        return torch.cat(
            [*(F.interpolate(field, half_size, mode="bilinear") for field in coarse), fine], 1
        )

    def decode(self, code: Tensor, z: Tensor, noise: Tensor) -> Tensor:
        def upsample_maps(maps: Tensor) -> Tensor:
            return shuffle_pixels(maps)[..., :height, :width]

        height, width = code.shape[2:]
        fields, grain = noise.split([self.first.in_channels, 3 * 4], 1)
        # bfloat16 is too imprecise for the input pixels.
        with torch.autocast(z.device.type, enabled=False):
            slope_changes, taps, focus, colour_matrix, gain, grain_strength, *hidden_shifts = (
                self.knobs(z).split(self.control_sizes, 1)
            )
            colour_matrix = 0.5 * colour_matrix.view(-1, 3, 4) + torch.eye(3, 4, device=z.device)
            colour_matrix = colour_matrix * (2 * gain[..., None]).exp()
            images = recolour_images(
                blur_images(code, self._compute_taps(taps, focus)),
                colour_matrix,
                0.5 * slope_changes,
            )
        hidden = fields.contiguous(memory_format=torch.channels_last)
        for layer, shift in zip((self.first, self.second), hidden_shifts, strict=True):
            hidden = layer(hidden)
            hidden = hidden.add_(shift[..., None, None].to(hidden.dtype)).relu_()
        shade, opacity, colour = upsample_maps(self.third(hidden)).split([1, 1, 3], 1)
        shaded = F.hardtanh(images * (2 * shade.sigmoid()), 0, 1)
        # The layer's colour overshoots a little, so that it can reach pure white and black.
        composited = torch.lerp(shaded, 1.2 * colour.sigmoid() - 0.1, (2 * opacity - 3).sigmoid())
        return quantise_images(
            torch.addcmul(composited, 0.2 * grain_strength[..., None, None], upsample_maps(grain))
        )

    def compute_regulariser(self, z: Tensor) -> Tensor:
        """Penalise two degrees of freedom to which the discriminator is insensitive.

        A non-linear tone curve brightens dark objects, which makes them too easy to classify.
        A blur that depends on z lets a search remove the object.
        """
        slope_changes, taps, focus, *_ = self.knobs(z).float().split(self.control_sizes, 1)
        blur_variation = sum((control - control.mean(0)).abs().mean() for control in (taps, focus))
        return TONE_CURVE_WEIGHT * slope_changes.abs().mean() + blur_variation

    @staticmethod
    def _compute_taps(tap_logits: Tensor, focus: Tensor) -> Tensor:
        """Return Gaussian taps whose width `focus` sets, adjusted by symmetric `tap_logits`."""
        offsets = torch.arange(TAP_COUNT, device=tap_logits.device) - TAP_COUNT // 2
        log_gaussian = -offsets.square() * (1 - 2 * focus[..., None]).exp()
        tap_logits = tap_logits.view(-1, 2, TAP_COUNT)
        return (log_gaussian + (tap_logits + tap_logits.flip(2)) / 2).softmax(2)

    def learner(self) -> Learner:
        return OverlayLearner(self, *self.learner_arguments)


def compute_content_loss(clean: Tensor, generated: Tensor) -> Tensor:
    """One minus the correlation of two batches' coarse brightness.

    It is invariant to a gain or offset that the batch shares. Without it, the model can fool the
    discriminator by discarding its input and generating variety from z.
    """
    coarse = [F.avg_pool2d(images.mean(1), 4).flatten() for images in (clean, generated)]
    return 1 - F.cosine_similarity(coarse[0] - coarse[0].mean(), coarse[1] - coarse[1].mean(), 0)


def compute_appearance_loss(corrupted: Tensor, generated: Tensor) -> Tensor:
    """Return the energy distance of two batches in colour, contrast and edge strength.

    The discriminator lags behind the model. With its loss alone, the model overshoots a strong
    corruption and can saturate at black or white, where the gradient is zero.
    """
    target_features = compute_appearance_features(corrupted)
    scale = target_features.std(0, correction=0) + 1 / 255
    return compute_energy_distance(
        compute_appearance_features(generated) / scale, target_features / scale
    )


class OverlayLearner(Learner):
    """Trains a copy against one discriminator; the model is that copy's moving average."""

    capturable = True

    def __init__(self, model: Overlay, batch_size: int, learning_rate: float) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.ema, self.generator = model, deepcopy(model)
        self.discriminator = Discriminator(24, scale_count=1)
        self.optimisers = [
            torch.optim.Adam(module.parameters(), learning_rate, (0.5, 0.99), fused=True)
            for module in (self.discriminator, self.generator)
        ]

    def step(self, clean: Tensor, corrupted: Tensor) -> Tensor:
        # Gradient ascent ends at the corners of z's domain, so those outputs must be realistic.
        z, noise = self.generator.draw(clean)
        corners = z.sign()
        decoded = self.generator.decode(clean, corners, noise)
        real, generated = standardise_images(corrupted, decoded)
        step_optimiser(
            self.optimisers[0], self.discriminator.compute_discriminator_loss(real, generated)
        )
        loss = self.discriminator.compute_generator_loss(generated) + compute_content_loss(
            clean, decoded
        )
        loss = (
            loss
            + APPEARANCE_WEIGHT * compute_appearance_loss(corrupted, decoded)
            + self.generator.compute_regulariser(corners)
        )
        step_optimiser(self.optimisers[1], loss)
        with torch.no_grad():
            for ema_parameter, parameter in zip(
                self.ema.parameters(), self.generator.parameters(), strict=True
            ):
                ema_parameter.lerp_(parameter, 1 - EMA_DECAY)
        return loss.detach()
