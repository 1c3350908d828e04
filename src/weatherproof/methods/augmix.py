"""AugMix (Hendrycks et al. 2019), sampled per image and vectorised over the batch.

Operations take uint8 images and, for each, a level in [0, 1) and a sign.
"""

import torch
from torch import Tensor
from torch.distributions import Beta, Dirichlet
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as vision

from weatherproof.methods.base import Batch, Method, Toolkit

MAX_DEPTH = 3
JSD_WEIGHT = 12
WARPS = ("rotate", "shear-x", "shear-y", "translate-x", "translate-y")


def posterize_images(images: Tensor, level: Tensor) -> Tensor:
    dropped_bits = (4 + 4 * level).to(torch.uint8).view(-1, 1, 1, 1)
    return images >> dropped_bits << dropped_bits


def solarize_images(images: Tensor, level: Tensor) -> Tensor:
    threshold = (255 - (256 * level).floor()).to(torch.uint8).view(-1, 1, 1, 1)
    return images ^ (images > threshold).to(torch.uint8) * 255


COLOUR_OPERATIONS = (
    lambda images, _: vision.autocontrast(images),
    lambda images, _: vision.equalize(images),
    posterize_images,
    solarize_images,
)


def warp_images(images: Tensor, operation: Tensor, level: Tensor) -> Tensor:
    """Apply to each image the one of WARPS that `operation` indexes, at a signed level."""
    image_count, _, height, width = images.shape
    rotation, shear_x, shear_y, translation_x, translation_y = (
        F.one_hot(operation, len(WARPS)).T * level
    )
    angle = torch.deg2rad((30 * rotation).trunc())
    # Coordinates run from -1 to 1, and a shear pivots on the top left corner.
    shift_x = 0.3 * shear_x + (translation_x * width / 3).trunc() * 2 / width
    shift_y = 0.3 * shear_y + (translation_y * height / 3).trunc() * 2 / height
    rows = [angle.cos(), 0.3 * shear_x - angle.sin(), shift_x]
    rows += [0.3 * shear_y + angle.sin(), angle.cos(), shift_y]
    matrices = torch.stack(rows, 1).view(image_count, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images.float(), grid, align_corners=False).round_().to(torch.uint8)


class AugMix(Method):
    def __init__(self, tools: Toolkit, severity: int, width: int, alpha: float) -> None:
        super().__init__(tools)
        self.severity, self.width, self.alpha = severity, width, alpha

    def counterpart(self, batch: Batch) -> Tensor:
        image_count, device = len(batch.images), batch.images.device
        with torch.autocast(device.type, enabled=False):
            pixels = (255 * batch.images).round().to(torch.uint8)
            chains = self.apply_chains(pixels.repeat(self.width, 1, 1, 1)).unflatten(
                0, (-1, image_count)
            )
        chain_weights = Dirichlet(torch.full((self.width,), float(self.alpha))).sample(
            (image_count,)
        )
        blend = Beta(float(self.alpha), float(self.alpha)).sample((image_count, 1))
        weights = torch.cat([1 - blend, blend * chain_weights / 255], 1).to(
            device, non_blocking=True
        )
        mixed = weights[:, 0].view(-1, 1, 1, 1) * batch.images
        for weight, chain in zip(weights.T[1:], chains, strict=True):
            mixed.addcmul_(weight.view(-1, 1, 1, 1), chain.float())
        return mixed.clamp_(0, 1)

    def apply_chains(self, images: Tensor) -> Tensor:
        """Apply one to three random operations to each image, in place.

        The operations are sampled on the host, which avoids synchronising with a GPU.
        """
        image_count = len(images)

        def select_on_device(values: Tensor, mask: Tensor) -> Tensor:
            return values[mask].to(images.device, non_blocking=True)

        rows, depth = torch.arange(image_count), torch.randint(1, MAX_DEPTH + 1, (image_count,))
        for chain_index in range(MAX_DEPTH):
            # Warps count from 0, and colour operations from -1 downwards.
            operation = torch.randint(-len(COLOUR_OPERATIONS), len(WARPS), (image_count,))
            level = torch.empty(image_count).uniform_(0.1, self.severity) / 10
            signed_level = level * (2 * torch.randint(2, (image_count,)) - 1)
            if (mask := (depth > chain_index) & (operation >= 0)).any():
                indices = select_on_device(rows, mask)
                images[indices] = warp_images(
                    images[indices],
                    select_on_device(operation, mask),
                    select_on_device(signed_level, mask),
                )
            for colour_index, apply_operation in enumerate(COLOUR_OPERATIONS, 1):
                if (mask := (depth > chain_index) & (operation == -colour_index)).any():
                    indices = select_on_device(rows, mask)
                    images[indices] = apply_operation(
                        images[indices], select_on_device(level, mask)
                    )
        return images


class AugMixJsd(AugMix):
    """Hendrycks et al.'s loss: two augmented views enter only the Jensen-Shannon term."""

    def objective(self, batch: Batch) -> Tensor:
        views = torch.cat([batch.images, self.counterpart(batch), self.counterpart(batch)])
        logits = self.tools.classify(views).float().unflatten(0, (3, -1))
        loss = self.tools.compute_total_loss(logits[0], batch.labels) / len(batch.labels)
        return loss + JSD_WEIGHT * compute_jensen_shannon(logits)


def compute_jensen_shannon(logits: Tensor) -> Tensor:
    """Return the batch mean of the divergence among (views, batch, classes) `logits`."""
    log_probabilities = logits.log_softmax(2)
    log_mixture = log_probabilities.exp().mean(0).clamp(1e-7, 1).log()
    return (log_probabilities.exp() * (log_probabilities - log_mixture)).sum(2).mean()
